// The entry point: navigation between the cohort and its cases, by mouse, keyboard and browser history.

class Report {
  constructor() {
    const onOpen = (prediction) => this.navigateTo(prediction);
    this.casePage = new CasePage(onOpen);
    this.caseTable = new CaseTable(onOpen, (findingIndex) => this.metricsPanel?.selectFinding(findingIndex));
    if (data.splits.length) {
      this.metricsPanel = new MetricsPanel((findingIndex) => this.caseTable.applyFilters({ finding: findingIndex }));
    }
    if (data.validation_metrics) renderValidationMetrics(data.validation_metrics);
    // A standalone page with one case and no failures has no cohort view to return to.
    this.isSingleCase = data.is_standalone && data.case_ids.length === 1 && !getElement("failures");
    getElement("back").hidden = getElement("case-pager").hidden = this.isSingleCase;
    getElement("back").onclick = () => this.navigateTo(null);
    getElement("previous-case").onclick = () => this.stepCase(-1);
    getElement("next-case").onclick = () => this.stepCase(1);
    addEventListener("keydown", (event) => this.handleKeyDown(event));
    addEventListener("popstate", () => this.restoreFromUrl());
    this.renderOodNotice();
    renderAudit(onOpen);
    if (annotationStore) {
      annotationStore.onchange = renderAnnotationStatus;
      renderAnnotationStatus();
    }
    this.restoreFromUrl();
  }

  /** If the URL names an unknown case or finding, the cohort is shown with an error. */
  restoreFromUrl() {
    urlState.readFragment();
    const { prediction, error } = resolveUrlPrediction();
    Object.assign(getElement("url-error"), { hidden: !error, textContent: error ?? "" });
    this.caseTable.restoreFromUrl();
    this.metricsPanel?.restoreFromUrl();
    this.showPage(this.isSingleCase ? this.caseTable.predictions[0] : prediction, { shouldRestoreFromUrl: true });
  }

  renderOodNotice() {
    const count = cohort.oodCaseIds.size;
    const onclick = () => {
      this.caseTable.applyFilters({ search: "", call: OOD_OPTION, outcome: "" });
      getElement("cases").scrollIntoView();
    };
    getElement("ood-notice").hidden = !count;
    setChildren(getElement("ood-notice"),
      `All calls are uncertain for ${formatCount(count, "out-of-distribution case")} (unlike the training cases). `,
      createElement("button", { className: "plain link", onclick }, "Show"));
  }

  /** Navigation between cases replaces the history entry, so that Back returns to the table. */
  navigateTo(prediction) {
    getElement("url-error").hidden = true;
    if (prediction && this.prediction) urlState.replaceParams(getCaseParams(prediction));
    else urlState.pushParams(getCaseParams(prediction));
    this.showPage(prediction);
  }

  /** Show the case page for `prediction`, or the cohort if there is none. */
  showPage(prediction, options) {
    const previousPrediction = this.prediction;
    if (!previousPrediction) this.cohortScrollY = scrollY;
    this.prediction = prediction;
    getElement("cohort").hidden = Boolean(prediction);
    getElement("case").hidden = !prediction;
    if (!prediction) {
      scrollTo(0, this.cohortScrollY);
      if (previousPrediction) this.caseTable.focusRow(previousPrediction.row);
      return;
    }
    const { predictions } = this.caseTable;
    this.position = predictions.findIndex(({ row }) => row === prediction.row);
    getElement("case-position").textContent =
      this.position < 0 ? "" : `${formatInteger(this.position + 1)} of ${formatInteger(predictions.length)}`;
    getElement("previous-case").disabled = !predictions[this.position - 1];
    getElement("next-case").disabled = !predictions[this.position + 1];
    this.casePage.showPrediction(prediction, options);
  }

  stepCase(offset) {
    const prediction = this.caseTable.predictions[this.position + offset];
    if (prediction) this.navigateTo(prediction);
  }

  handleKeyDown(event) {
    const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
    const isSliderInput = event.target.type === "range" && /Left|Right/.test(event.key);
    if (!this.prediction || hasModifier || isSliderInput || event.target.type === "number") return;
    const handler = this.casePage.editor.getKeyHandler(event) ?? {
      ArrowLeft: () => this.stepCase(-1),
      ArrowRight: () => this.stepCase(1),
      ArrowUp: () => this.casePage.view?.stepInstance?.(-1),
      ArrowDown: () => this.casePage.view?.stepInstance?.(1),
      Escape: () => this.isSingleCase || this.navigateTo(null),
      m: () => this.casePage.toggleHeatmap(),
      "[": () => this.casePage.stepFinding(-1),
      "]": () => this.casePage.stepFinding(1),
    }[event.key];
    if (!handler) return;
    event.preventDefault();
    handler();
  }
}

document.body.classList.toggle("embedded", top !== self); // The upload page provides the header.
addEventListener("DOMContentLoaded", () => new Report());

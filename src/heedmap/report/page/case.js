// The case page: the list of findings, the controls, and the view of the selected source.

const MISSING_SCRIPT_MESSAGE = "This case's images are missing. Keep the report directory beside index.html.";
const CORRUPT_SCRIPT_MESSAGE = "This case could not be rendered: its file in the report directory is corrupt.";
const NO_EVIDENCE_MESSAGE = "No evidence was stored for this case. To store it, predict with --evidence all.";
const OOD_MESSAGE = "This case is out-of-distribution (unlike the training cases), so every call is uncertain. " +
  "Check the scan's type and orientation.";
const LEGENDS_BY_TASK = {
  multilabel: "Dot: probability. Band: its interval over ensemble members and samples. Tick: threshold.",
  multiclass: "Dot: probability. Band: its interval over ensemble members and samples.",
  regression: "The predicted value and its 90% interval. The heatmap shows the regions that increase it.",
  survival: "The log hazard ratio relative to baseline, and its interval over ensemble members. " +
    "The heatmap shows the regions that increase the risk.",
};
const sourcesByCase = new Map();

/** The JSONP callback of the case scripts. Its name and its argument are a stored format. */
function receiveCase({ case: caseId, sources }) {
  sourcesByCase.set(caseId, sources);
}

/** Return a row's sources, or null if its script is missing. */
async function loadSources(row) {
  const caseId = data.case_ids[row];
  if (!data.is_standalone && data.script_paths[row]) {
    const script = createElement("script", { src: data.script_paths[row] });
    await new Promise((resolve) => document.head.append(Object.assign(script, { onload: resolve, onerror: resolve })));
    script.remove();
  }
  const sources = sourcesByCase.get(caseId) ?? null;
  if (!data.is_standalone) sourcesByCase.delete(caseId);
  return sources;
}

/** Render mutually exclusive toggle buttons. The group is hidden if it has fewer than two. */
function renderButtonGroup(parent, labels, selectedIndex, onSelect) {
  parent.hidden = labels.length < 2;
  setChildren(parent, labels.map((label, index) =>
    createElement("button", { ariaPressed: index === selectedIndex, onclick: () => onSelect(index) }, label)));
}

/** Return the index of the source that contains the finding's peak, or else its highest score. */
function findTopSource(sources, findingIndex) {
  const maxCodes = sources.map(({ peaks, maps, count }) => {
    if (peaks?.[findingIndex]) return Infinity;
    const codes = unpackArray(maps[0]).subarray(findingIndex * count, (findingIndex + 1) * count);
    return codes.reduce((max, code) => Math.max(max, code));
  });
  return Math.max(0, maxCodes.indexOf(Math.max(...maxCodes)));
}

class CasePage {
  /** `onOpen` is called with the prediction of a clicked finding. */
  constructor(onOpen) {
    Object.assign(this, { onOpen, layerIndex: 0, loadQueue: Promise.resolve(), editor: new AnnotationEditor(this) });
    this.displayState = { editor: this.editor };
    getElement("findings-legend").hidden = !hasCalls;
    getElement("findings-legend").textContent = LEGENDS_BY_TASK[data.task] ?? "";
    for (const id of ["opacity", "tissue-mask", "annotations", "peak"]) getElement(id).oninput = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(getElement("main-pane"));
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
  }

  /** Loads run sequentially, and a load is skipped if a newer request has superseded it. */
  showPrediction(prediction = this.prediction, { shouldRestoreFromUrl = false } = {}) {
    const getIndexParam = (key) => urlState.getParam(key) && Number(urlState.getParam(key));
    const selection = shouldRestoreFromUrl
      ? { sourceIndex: getIndexParam("source"), layerIndex: getIndexParam("view"), instanceIndex: getIndexParam("slice") }
      : {};
    const request = { prediction };
    Object.assign(this, { latestRequest: request, prediction, view: null });
    this.editor.draftBox = null;
    getElement("case").ariaBusy = true;
    this.loadQueue = this.loadQueue
      .then(() => request === this.latestRequest && this.loadPrediction(prediction, selection))
      .catch((error) => {
        this.renderPlaceholder(CORRUPT_SCRIPT_MESSAGE);
        reportError(error);
      })
      .then(() => { getElement("case").ariaBusy = request !== this.latestRequest; });
  }

  async loadPrediction(prediction, { sourceIndex, layerIndex, instanceIndex }) {
    const { row, caseId, findingIndex } = prediction;
    if (row !== this.row) {
      this.sources = await loadSources(row);
      Object.assign(this, { row, views: [], findingIndex: null });
      this.renderFindings(row);
    }
    if (findingIndex !== this.findingIndex) {
      this.findingIndex = findingIndex;
      this.sourceIndex = findTopSource(this.sources ?? [], findingIndex);
    }
    if (this.sources?.[sourceIndex]) this.sourceIndex = sourceIndex;
    if (LAYER_SCALES[layerIndex]) this.layerIndex = layerIndex;
    Object.assign(this.displayState, { findingIndex, layerIndex: this.layerIndex });
    const source = this.sources?.[this.sourceIndex];
    if (source) this.views[this.sourceIndex] ??= createSourceView(source, this.displayState, caseId, this.sourceIndex);
    const view = this.views[this.sourceIndex];

    // Annotations index the frames of all sources consecutively.
    const frameCounts = (this.sources ?? []).map(({ slices }) => slices?.length ?? 1);
    this.frameOffset = sum(frameCounts.slice(0, this.sourceIndex));
    this.frameCount = sum(frameCounts);
    this.maskContours = data.mask_contours
      .filter(([maskCaseId, maskFindingIndex]) => maskCaseId === caseId && maskFindingIndex === findingIndex)
      .map(([, , caseFrameIndex, points]) => ({ frameIndex: caseFrameIndex - this.frameOffset, points }))
      .filter(({ frameIndex }) => frameIndex >= 0 && frameIndex < frameCounts[this.sourceIndex]);

    this.renderDetails(prediction, source);
    if (!view) return this.renderPlaceholder(data.script_paths[row] ? MISSING_SCRIPT_MESSAGE : NO_EVIDENCE_MESSAGE);
    await view.load(instanceIndex);
    if (prediction !== this.prediction) return; // A stale view would attach annotations to the wrong case.
    this.view = view;
    urlState.replaceParams({ source: frameCounts.length > 1 ? this.sourceIndex : null, view: this.layerIndex || null });
    this.renderViewer(view);
    this.refreshAnnotations();
  }

  stepFinding(offset) {
    const predictions = getPredictions(this.prediction.row);
    const position = predictions.findIndex(({ findingIndex }) => findingIndex === this.prediction.findingIndex);
    const nextPrediction = predictions[position + offset];
    if (nextPrediction) this.onOpen(nextPrediction);
  }

  refreshAnnotations() {
    getElement("annotations-control").hidden = !this.maskContours?.length && !annotationStore?.isAnnotated(this.prediction);
    this.editor.renderToolbar();
    this.draw();
  }

  renderFindings(row) {
    const createButton = (prediction) => createElement("button", { className: "finding", onclick: () => this.onOpen(prediction) },
      createElement("span", { className: "name" }, prediction.finding),
      createCallChip(prediction),
      createElement("b", { title: data.estimate_title }, formatEstimate(prediction.estimate)),
      createGauge(prediction),
      hasCalls && createElement("small", {}, formatInterval(prediction),
        prediction.threshold !== undefined && ` · threshold ${formatProbability(prediction.threshold)}`),
      data.target_texts[row] && createElement("small", { className: "label" }, `observed: ${data.target_texts[row]}`),
      prediction.label &&
        createElement("small", { className: prediction.isConfidentError ? "label error" : "label" }, `labeled ${prediction.label}`));
    this.buttonsByFinding = new Map(getPredictions(row).map((prediction) => [prediction.findingIndex, createButton(prediction)]));
    setChildren(getElement("findings"), [...this.buttonsByFinding.values()]);
  }

  /** Render the heading, the summary, the selected finding, the covariate terms and the notes. */
  renderDetails(prediction, source) {
    const { caseId, row, findingIndex } = prediction;
    Object.assign(getElement("case-id"), { textContent: caseId, title: caseId });
    setChildren(getElement("case-summary"), createCaseSummary(prediction, this.sources));
    setChildren(getElement("case-flags"), createWarningChips(caseId), getSplitName(row) && createChip(getSplitName(row), ""));

    for (const [index, button] of this.buttonsByFinding) button.ariaPressed = index === findingIndex;
    const list = getElement("findings");
    const { offsetTop, offsetHeight } = this.buttonsByFinding.get(findingIndex);
    list.scrollTop = clamp(list.scrollTop, offsetTop + offsetHeight - list.clientHeight, offsetTop);

    const terms = (source?.terms ?? []).map(([covariate, values]) =>
      `${covariate} ${values[findingIndex] < 0 ? "−" : "+"}${formatEstimate(Math.abs(values[findingIndex]))}`);
    getElement("terms").textContent = terms.length ? `Covariate contributions${isValueTask ? "" : " (log-odds)"}: ${terms.join(", ")}` : "";

    const firstRow = data.case_ids.indexOf(caseId);
    const notes = [
      cohort.oodCaseIds.has(caseId) && OOD_MESSAGE,
      source && firstRow !== row &&
        `The heatmap is from ${getSplitName(firstRow) || "the first split"}, whose test set also contains this case.`,
      ...(source?.notes ?? []),
    ];
    setChildren(getElement("case-notes"), notes.map((note) => note && createElement("p", { className: "notice" }, note)));
  }

  renderViewer(view) {
    getElement("toolbar").hidden = getElement("footer").hidden = false;
    const sourceLabels = this.sources.map(({ role }, index) => role ?? `File ${index + 1}`);
    renderButtonGroup(getElement("sources"), sourceLabels, this.sourceIndex, (index) => {
      this.sourceIndex = index;
      this.showPrediction();
    });
    renderButtonGroup(getElement("layers"), LAYER_SCALES.map(({ title }) => title), this.layerIndex, (index) => {
      this.layerIndex = index;
      this.showPrediction();
    });
    getElement("opacity-control").hidden = !view.hasOverlay;
    getElement("tissue-mask-control").hidden = !view.source.mask;
    getElement("heatmap-title").textContent = this.prediction.finding;
    getElement("meaning").textContent = view.colorScale.description;
    getElement("peak-control").hidden = !view.peak?.at || !view.hasOverlay;
    getElement("peak-text").textContent = view.peak ? `Peak, confidence ${formatPercent(view.peak.confidence)}` : "";
    getElement("hint").textContent = view.hint;
    setChildren(getElement("legends"), view.colorScale.createLegend(),
      view.hasRelevanceMaps && createElement("span", { className: "legend" }, "Within tile:", RELEVANCE_SCALE.createLegend()));
    setChildren(getElement("main-pane"), view.mainElement);
    setChildren(getElement("side-pane"), view.sideElements);
  }

  /** Replace the viewer with `message`. */
  renderPlaceholder(message) {
    getElement("toolbar").hidden = getElement("footer").hidden = true;
    this.editor.renderToolbar();
    setChildren(getElement("side-pane"));
    setChildren(getElement("main-pane"), createElement("p", { className: "placeholder" }, message));
  }

  draw() {
    if (!this.view || getElement("case").hidden) return;
    const areAnnotationsVisible = getElement("annotations").checked;
    Object.assign(this.displayState, {
      opacity: getElement("opacity").valueAsNumber,
      isTissueMaskVisible: getElement("tissue-mask").checked,
      isPeakVisible: getElement("peak").checked,
      areAnnotationsVisible,
      maskContours: areAnnotationsVisible ? this.maskContours : [],
    });
    this.view.draw();
  }

  toggleHeatmap() {
    const slider = getElement("opacity");
    const opacity = slider.valueAsNumber;
    slider.value = opacity ? 0 : this.previousOpacity || slider.defaultValue;
    this.previousOpacity = opacity;
    this.draw();
  }
}

// The case table: one row per case, which shows the finding that best matches the filters.

const ROWS_PER_PAGE = 50;
const CONFIDENT_ERRORS_OPTION = "Confident errors";
const ALL_ERRORS_OPTION = "All errors";
const QUEUE_OPTION = "Annotation queue";
const OOD_OPTION = "ood";
const OUTCOME_FILTERS = {
  [CONFIDENT_ERRORS_OPTION]: (prediction) => prediction.isConfidentError,
  [ALL_ERRORS_OPTION]: (prediction) => prediction.isError,
  "Correct": (prediction) => prediction.outcome === "correct",
  ...(!isMulticlass && {
    "False positives": (prediction) => prediction.outcome === "false positive",
    "False negatives": (prediction) => prediction.outcome === "false negative",
    "Labeled present": (prediction) => prediction.label === "present",
  }),
};
const CALLS_BY_TASK = { survival: ["high", "uncertain", "low"], regression: [], multiclass: ["positive", "uncertain"] };
const FILTERABLE_CALLS = CALLS_BY_TASK[data.task] ?? ["positive", "uncertain", "negative"];
const FILTER_IDS_BY_PARAM = { search: "search", only: "finding", call: "call", outcome: "outcome" };

const compareText = new Intl.Collator("en", { numeric: true }).compare;
const annotationQueue = (data.editor_data?.queue ?? []).map(([row, findingIndex]) => new FindingPrediction(row, findingIndex));

// Both functions of a column take a prediction. The first click sorts strings ascending, and numbers descending.
const COLUMNS = [
  {
    title: "Case",
    getSortKey: ({ caseId }) => caseId,
    createContent: (prediction) => [
      createCaseLink(prediction),
      ...createWarningChips(prediction.caseId),
      annotationStore?.isAnnotated(prediction) && createChip("annotated", "neutral"),
    ],
  },
  data.splits.length > 1 && {
    title: "Split",
    getSortKey: ({ row }) => getSplitName(row) ?? "",
    createContent: ({ row }) => getSplitName(row),
  },
  !isValueTask && {
    title: isMulticlass ? "Predicted" : data.is_exclusive ? "Class" : "Finding",
    getSortKey: ({ finding }) => finding,
    createContent: ({ finding }) => finding,
  },
  {
    title: data.estimate_title,
    getSortKey: ({ estimate }) => estimate,
    createContent: (prediction) => [
      createElement("b", {}, formatEstimate(prediction.estimate)),
      createGauge(prediction),
      createElement("small", {}, formatInterval(prediction)),
    ],
  },
  hasCalls && FILTERABLE_CALLS.length && {
    title: "Call",
    getSortKey: ({ call }) => CALLS.indexOf(call),
    createContent: createCallChip,
  },
  (hasLabels || data.target_texts.some(Boolean)) && {
    title: isMulticlass ? "True class" : isValueTask ? "Observed" : "Label",
    getSortKey: formatGroundTruth,
    createContent: formatGroundTruth,
  },
  hasLabels && {
    title: "Outcome",
    getSortKey: (prediction) => (prediction.isError ? prediction.confidence : -1),
    createContent: createOutcomeLabel,
  },
  hasCalls && data.findings.length > 1 && !data.is_exclusive && {
    title: "Other findings",
    createContent: createOtherFindingChips,
  },
].filter(Boolean);
const findColumn = (title) => COLUMNS.find((column) => column.title === title);

function createCaseLink(prediction) {
  const href = `#${urlState.mergeParams(getCaseParams(prediction))}`;
  return createElement("a", { href, title: prediction.caseId }, prediction.caseId);
}

function formatGroundTruth(prediction) {
  if (isValueTask) return data.target_texts[prediction.row] || "unknown";
  return (isMulticlass ? prediction.trueClass : prediction.label) || "unknown";
}

function createOutcomeLabel({ outcome, isError, isConfidentError, call }) {
  if (!outcome) return null;
  const text = call === "uncertain" ? `${isError ? "incorrect" : "correct"} (uncertain)` : outcome;
  return createElement("span", { className: isConfidentError ? "error" : "muted" }, text);
}

function createOtherFindingChips(prediction) {
  const uncertainFindings = listOtherFindings(prediction, "uncertain");
  return [
    ...truncateNames(listOtherFindings(prediction, "positive")).map((name) => createChip(name, "positive")),
    uncertainFindings.length &&
      createChip(`${uncertainFindings.length} uncertain`, "uncertain", truncateNames(uncertainFindings).join(", ")),
  ];
}

/** Return [the predicted class] of a multiclass row if it or the true class is in `findingIndices`, else []. */
function matchPredictedClass(row, findingIndices) {
  const [predicted] = getPredictions(row);
  const isMatch = findingIndices.some((index) => index === predicted.findingIndex || data.findings[index] === predicted.trueClass);
  return isMatch ? [predicted.findingIndex] : [];
}

/** Return a predicate on case IDs. The query may also be a filename or a path, as in a label table. */
function createSearchFilter(text) {
  const query = text.trim().toLowerCase().replaceAll("\\", "/");
  const stem = query.replace(/(\.ome|\.nii)?\.[a-z][a-z\d]{1,6}$/, "");
  const isMatch = (id) => id.includes(query) || `/${stem}`.endsWith(`/${id}`) || (stem && id.endsWith(stem));
  return (caseId) => [caseId, ...(annotationStore?.sourceIdsByCase.get(caseId) ?? [])].some((id) => isMatch(id.toLowerCase()));
}

class CaseTable {
  /** `onOpen` is called with a clicked row's prediction, and `onFindingFilter` with the filtered finding's index. */
  constructor(onOpen, onFindingFilter) {
    Object.assign(this, { onOpen, onFindingFilter });
    setOptions(getElement("finding"), [["", data.is_exclusive ? "Any class" : "Any finding"], ...data.findings.entries()]);
    setOptions(getElement("call"), [
      ["", "Any call"],
      ...FILTERABLE_CALLS.map((call) => [call, `Called ${call}`]),
      ...(cohort.oodCaseIds.size ? [[OOD_OPTION, "Out-of-distribution"]] : []),
    ]);
    const outcomes = [...(hasLabels ? Object.keys(OUTCOME_FILTERS) : []), ...(annotationQueue.length ? [QUEUE_OPTION] : [])];
    setOptions(getElement("outcome"), [["", "Any outcome"], ...outcomes.map((name) => [name, name])]);
    for (const select of ["call", "outcome"].map(getElement)) select.hidden = !hasCalls || select.options.length < 2;
    getElement("finding").hidden = isValueTask;
    getElement("show-errors").hidden = !hasLabels;
    getElement("start-annotation").hidden = !annotationQueue.length;

    for (const id of Object.values(FILTER_IDS_BY_PARAM)) getElement(id).oninput = () => this.applyFilters({});
    getElement("show-errors").onclick = () => {
      Object.assign(this, { requestedSortColumn: findColumn("Outcome"), isReversed: false });
      this.applyFilters({ search: "", call: "", outcome: CONFIDENT_ERRORS_OPTION });
    };
    getElement("start-annotation").onclick = () => {
      this.applyFilters({ search: "", call: "", outcome: QUEUE_OPTION });
      const unannotated = this.predictions.find((prediction) => !annotationStore.isAnnotated(prediction));
      if (unannotated) this.onOpen(unannotated);
    };
    getElement("previous-page").onclick = () => this.renderPage(this.pageIndex - 1);
    getElement("next-page").onclick = () => this.renderPage(this.pageIndex + 1);
  }

  /** Restore the filters, the sort order and the page index. */
  restoreFromUrl() {
    for (const [param, id] of Object.entries(FILTER_IDS_BY_PARAM)) {
      const control = getElement(id);
      control.value = urlState.getParam(param) ?? "";
      if (control.selectedIndex < 0) control.value = "";
    }
    const column = findColumn(urlState.getParam("sort"));
    this.requestedSortColumn = column?.getSortKey ? column : null;
    this.isReversed = urlState.getParam("reversed") !== null;
    this.applyFilters({}, Number(urlState.getParam("page")) || 0);
  }

  /** Set the filter controls from `valuesById`, then filter, sort and render the rows. */
  applyFilters(valuesById, pageIndex = 0) {
    for (const [id, value] of Object.entries(valuesById)) getElement(id).value = value;
    const findingFilter = getElement("finding").value;
    if (findingFilter) this.onFindingFilter(Number(findingFilter));
    const column = this.requestedSortColumn ?? findColumn(data.estimate_title);
    const entries = this.findMatches().map((prediction) => [column.getSortKey(prediction), prediction]);
    const isTextColumn = typeof entries[0]?.[0] === "string";
    const compareKeys = isTextColumn ? compareText : (a, b) => b - a;
    const isInQueueOrder = getElement("outcome").value === QUEUE_OPTION && !this.requestedSortColumn;
    this.sortColumn = isInQueueOrder ? null : column;
    if (this.sortColumn) entries.sort(([a], [b]) => (this.isReversed ? compareKeys(b, a) : compareKeys(a, b)));
    this.predictions = entries.map(([, prediction]) => prediction);
    this.isDescending = isTextColumn === this.isReversed;
    this.renderPage(clamp(pageIndex, 0, Math.max(0, Math.ceil(entries.length / ROWS_PER_PAGE) - 1)));
  }

  /** Return the best matching prediction of each row that passes the filters. */
  findMatches() {
    const [searchText, findingFilter, callFilter, outcomeFilter] =
      ["search", "finding", "call", "outcome"].map((id) => getElement(id).value);
    const matchesSearch = createSearchFilter(searchText);
    const matchesFinding = (findingIndex) => !findingFilter || findingIndex === Number(findingFilter);
    const matchesCall = (prediction) =>
      !callFilter || prediction.call === callFilter || (callFilter === OOD_OPTION && cohort.oodCaseIds.has(prediction.caseId));
    if (outcomeFilter === QUEUE_OPTION) {
      return annotationQueue.filter((prediction) =>
        matchesSearch(prediction.caseId) && matchesCall(prediction) && matchesFinding(prediction.findingIndex));
    }
    const matchesOutcome = OUTCOME_FILTERS[outcomeFilter] ?? (() => true);
    const isErrorFilter = [CONFIDENT_ERRORS_OPTION, ALL_ERRORS_OPTION].includes(outcomeFilter);
    const getPriority = (prediction) => (isErrorFilter ? prediction.confidence : prediction.priority);
    return data.case_ids.flatMap((caseId, row) => {
      if (!matchesSearch(caseId)) return [];
      // Without a finding filter, a case is negative only if its highest-priority finding is.
      if (callFilter === "negative" && !findingFilter && getPredictions(row)[0].call !== callFilter) return [];
      const findingIndices = findingFilter ? getFindingIndices(row).filter(matchesFinding) : getFindingIndices(row);
      let bestMatch = null;
      for (const findingIndex of isMulticlass ? matchPredictedClass(row, findingIndices) : findingIndices) {
        const prediction = new FindingPrediction(row, findingIndex);
        if (!matchesCall(prediction) || !matchesOutcome(prediction)) continue;
        if (!bestMatch || getPriority(prediction) > getPriority(bestMatch)) bestMatch = prediction;
      }
      return bestMatch ?? [];
    });
  }

  /** Render the page that contains `row`, highlight the row, and focus its link. */
  focusRow(row) {
    const position = this.predictions.findIndex((prediction) => prediction.row === row);
    if (position < 0) return;
    this.renderPage(Math.floor(position / ROWS_PER_PAGE));
    const rowElement = getElement("case-table").tBodies[0].rows[position % ROWS_PER_PAGE];
    rowElement.classList.add("selected");
    rowElement.querySelector("a").focus();
  }

  renderPage(pageIndex) {
    this.pageIndex = pageIndex;
    const filterParams = Object.entries(FILTER_IDS_BY_PARAM).map(([param, id]) => [param, getElement(id).value]);
    urlState.replaceParams({
      ...Object.fromEntries(filterParams),
      sort: this.requestedSortColumn?.title,
      reversed: this.isReversed ? 1 : null,
      page: pageIndex || null,
    });
    const start = pageIndex * ROWS_PER_PAGE;
    const rowCount = this.predictions.length;
    const pagePredictions = this.predictions.slice(start, start + ROWS_PER_PAGE);
    getElement("count").textContent = rowCount
      ? `${formatInteger(start + 1)}–${formatInteger(start + pagePredictions.length)} of ${formatInteger(rowCount)}`
      : "No matching cases";
    getElement("previous-page").disabled = pageIndex === 0;
    getElement("next-page").disabled = start + ROWS_PER_PAGE >= rowCount;
    const table = getElement("case-table");
    setChildren(table.tHead, createElement("tr", {}, COLUMNS.map((column) => this.createHeaderCell(column))));
    setChildren(table.tBodies[0], pagePredictions.map((prediction) => this.createRow(prediction)));
  }

  createHeaderCell(column) {
    if (!column.getSortKey) return createElement("th", {}, column.title);
    const onclick = () => {
      this.requestedSortColumn = column;
      this.isReversed = this.sortColumn === column && !this.isReversed;
      this.applyFilters({});
    };
    const direction = this.isDescending ? "descending" : "ascending";
    return createElement("th", { ariaSort: this.sortColumn === column ? direction : "none" },
      createElement("button", { className: "plain", onclick }, column.title));
  }

  createRow(prediction) {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey) return; // The browser opens the link in a new tab.
      event.preventDefault();
      this.onOpen(prediction);
    };
    return createElement("tr", { onclick }, COLUMNS.map(({ createContent }) => createElement("td", {}, createContent(prediction))));
  }
}

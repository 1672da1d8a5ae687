// The cohort's predictions, and the elements that display one in the case table and on the case page.

const data = JSON.parse(getElement("data").textContent); // See `CohortView` in pages.py.
const CALLS = ["negative", "uncertain", "positive", "low", "high", ""];
const LABELS = ["absent", "present", null];

const cohort = {
  estimates: unpackArray(data.estimates, Float32Array),
  low: unpackArray(data.low, Float32Array),
  high: unpackArray(data.high, Float32Array),
  calls: unpackArray(data.calls),
  labels: unpackArray(data.labels),
  folds: unpackArray(data.folds, Uint16Array),
  oodCaseIds: new Set(data.ood_case_ids),
  trainingCaseIds: new Set(data.training_case_ids),
};
const hasCalls = cohort.calls.length > 0;
const hasLabels = cohort.labels.some((label) => LABELS[label]);
const isValueTask = data.task === "regression" || data.task === "survival";
const isMulticlass = data.task === "multiclass";
const getSplitName = (row) => data.splits[cohort.folds[row]]?.name;

const toLogOdds = (probability) => Math.log((probability + 1e-7) / (1 - probability + 1e-7));

/** The prediction for one finding in one row. A plain classifier has no call and no threshold. */
class FindingPrediction {
  constructor(row, findingIndex) {
    this.row = row;
    this.findingIndex = findingIndex;
    this.offset = row * data.findings.length + findingIndex;
  }

  get caseId() { return data.case_ids[this.row]; }
  get finding() { return data.findings[this.findingIndex]; }
  get estimate() { return cohort.estimates[this.offset]; }
  get low() { return cohort.low[this.offset]; }
  get high() { return cohort.high[this.offset]; }
  get call() { return CALLS[cohort.calls[this.offset]]; }
  get label() { return LABELS[cohort.labels[this.offset]]; }
  get isChanceLevel() { return data.is_chance_level[this.findingIndex]; }
  get isNormalClass() { return data.is_normal_class[this.findingIndex]; }

  get threshold() {
    return isMulticlass || isValueTask ? undefined : data.thresholds[cohort.folds[this.row]]?.[this.findingIndex];
  }

  /** Orders a case's findings: positive calls, then uncertain calls, with ties broken by the estimate. */
  get priority() {
    if (isMulticlass || isValueTask || !hasCalls) return this.estimate;
    return 2 * (this.isChanceLevel ? -1 : CALLS.indexOf(this.call)) + this.estimate;
  }

  /** The distance from the threshold in log-odds. Multiclass tasks have no threshold, and use the probability. */
  get confidence() {
    return isMulticlass ? this.estimate : Math.abs(toLogOdds(this.estimate) - toLogOdds(this.threshold));
  }

  /** The name of the case's labeled class, in a multiclass task. */
  get trueClass() {
    return data.findings.find((_, index) => new FindingPrediction(this.row, index).label === "present");
  }

  /** The CSS class of the call. A positive call for the normal class is not highlighted. */
  get callClassName() {
    if (this.call === "positive" && this.isNormalClass) return "neutral";
    return { high: "positive", low: "negative", "": "neutral" }[this.call] ?? this.call ?? "";
  }

  /** The comparison with the label. An uncertain call is scored by thresholding its probability. */
  get outcome() {
    if (!this.label) return null;
    if (isMulticlass) {
      if (getPredictions(this.row)[0].findingIndex !== this.findingIndex) return null;
      return this.label === "present" ? "correct" : "incorrect";
    }
    const isPositive = this.call === "uncertain" ? this.estimate >= this.threshold : this.call === "positive";
    if (isPositive === (this.label === "present")) return "correct";
    return isPositive ? "false positive" : "false negative";
  }

  get isError() { return this.outcome !== null && this.outcome !== "correct"; }
  get isConfidentError() { return this.isError && this.call !== "uncertain"; }
}

const ALL_FINDING_INDICES = range(data.findings.length);
const getFindingIndices = (row) => data.finding_indices_by_row[row] ?? ALL_FINDING_INDICES;

/** Return a row's predictions by descending priority. */
function getPredictions(row) {
  const predictions = getFindingIndices(row).map((index) => new FindingPrediction(row, index));
  return predictions.sort((a, b) => b.priority - a.priority);
}

/** Return the names of the row's other findings that have `call`, except chance-level findings. */
function listOtherFindings({ row, findingIndex }, call) {
  return getPredictions(row)
    .filter((other) => other.call === call && other.findingIndex !== findingIndex && !other.isChanceLevel)
    .map((other) => other.finding);
}

const truncateNames = (names) => (names.length > 4 ? [...names.slice(0, 3), `${names.length - 3} more`] : names);

/** Create a 0 to 1 axis that shows the probability, its interval and the threshold. */
function createGauge({ estimate, low, high, threshold, call, callClassName }) {
  if (data.estimate_title !== "Probability") return null;
  return createElement("span", { className: `gauge ${callClassName}` },
    call && createElement("i", { className: "interval", style: `left: ${100 * low}%; right: ${100 * (1 - high)}%` }),
    threshold !== undefined && createElement("i", { className: "threshold", style: `left: ${100 * threshold}%` }),
    createElement("i", { className: "dot", style: `left: ${100 * estimate}%` }));
}

const CALL_TITLES = { high: "high risk", low: "low risk" };
const CHANCE_LEVEL_TOOLTIP = "Not better than chance in validation: the probability and the heatmap are unreliable.";

const createChip = (text, className, title = "") => createElement("span", { className: `chip ${className}`, title }, text);
const createChanceLevelChip = () => createChip("chance level", "warning", CHANCE_LEVEL_TOOLTIP);

function createCallChip({ call, callClassName, isChanceLevel }) {
  if (isChanceLevel) return createChanceLevelChip();
  return call && createChip(CALL_TITLES[call] ?? call, callClassName);
}

function createWarningChips(caseId) {
  return [
    cohort.oodCaseIds.has(caseId) && createChip("out-of-distribution", "warning", "This case is unlike the training cases"),
    cohort.trainingCaseIds.has(caseId) && createChip("in training set", "warning", "The model was trained on this case"),
  ];
}

function formatEstimate(value) {
  if (data.task === "regression") return formatValue(value);
  return isValueTask ? value.toFixed(2) : formatProbability(value);
}

function formatInterval({ low, high }) {
  return hasCalls ? `${formatEstimate(low)}${isValueTask ? " to " : "–"}${formatEstimate(high)}` : "";
}

// The page's state, stored in the URL fragment so that a reload or a link restores it.

const CASE_PARAMS = ["case", "finding", "split", "source", "slice", "view"];
const MAX_WRITES_PER_WINDOW = 30;
const RATE_WINDOW_MS = 5000;
const DEBOUNCE_MS = 150;

class UrlState {
  constructor() {
    this.recentWriteCount = 0;
    this.readFragment();
  }

  readFragment() {
    clearTimeout(this.debounceTimer);
    this.params = new URLSearchParams(data.is_standalone ? "" : location.hash.slice(1));
  }

  getParam(key) { return this.params.get(key); }

  /** Return a copy of the parameters with `changes` applied. Null, undefined or "" deletes one. */
  mergeParams(changes) {
    const params = new URLSearchParams(this.params);
    for (const [key, value] of Object.entries(changes)) {
      if (value == null || value === "") params.delete(key);
      else params.set(key, value);
    }
    return params;
  }

  /** Update the current history entry. Browsers rate-limit this, so bursts (scrolling) are debounced. */
  replaceParams(changes) {
    const previousFragment = `${this.params}`;
    this.params = this.mergeParams(changes);
    if (`${this.params}` === previousFragment) return;
    clearTimeout(this.debounceTimer);
    if (this.recentWriteCount >= MAX_WRITES_PER_WINDOW) {
      this.debounceTimer = setTimeout(() => this.writeFragment("replaceState"), DEBOUNCE_MS);
      return;
    }
    this.recentWriteCount += 1;
    setTimeout(() => { this.recentWriteCount -= 1; }, RATE_WINDOW_MS);
    this.writeFragment("replaceState");
  }

  /** Flush any debounced update, then add a history entry. */
  pushParams(changes) {
    this.writeFragment("replaceState");
    this.params = this.mergeParams(changes);
    this.writeFragment("pushState");
  }

  writeFragment(historyMethod) {
    if (data.is_standalone) return;
    const hash = `#${this.params}`;
    if (historyMethod === "pushState" || hash !== (location.hash || "#")) history[historyMethod](null, "", hash);
  }
}

const urlState = new UrlState();

/** Return the parameter changes that open `prediction`, or that close the case page if it is null. */
function getCaseParams(prediction) {
  const clearedParams = Object.fromEntries(CASE_PARAMS.map((key) => [key, null]));
  const split = prediction && data.splits.length > 1 ? cohort.folds[prediction.row] : null;
  return { ...clearedParams, case: prediction?.caseId, finding: prediction?.finding, split };
}

/** Return { prediction } for the case in the URL, { error } if it does not exist, or {} if there is none. */
function resolveUrlPrediction() {
  const [caseId, finding, split] = ["case", "finding", "split"].map((key) => urlState.getParam(key));
  if (caseId === null) return {};
  const row = data.case_ids.findIndex((id, index) => id === caseId && (!split || cohort.folds[index] === Number(split)));
  if (row < 0) return { error: `This report has no case “${caseId}”${split ? " in that split" : ""}.` };
  const prediction = getPredictions(row).find((candidate) => finding === null || candidate.finding === finding);
  if (prediction) return { prediction };
  return { error: `This report has no finding “${finding}”. Expected one of: ${data.findings.join(", ")}.` };
}

// The metrics panel: key metrics, the per-finding table, and the plots of the selected finding.

const METRIC_SPECS = [
  ...data.metric_specs,
  ["scan_gain", "Gain over covariates", "The AUROC, C-index or R² minus that of the covariates alone, paired by patient", true],
].map(([name, title, description, isShownByDefault]) => ({ name, title, description, isShownByDefault }));
const PRIOR_BASELINE_TOOLTIP = "The metric for a heatmap that ignores the image: a fixed point or slice position, or a random tile";
const SITE_HELD_OUT_TOOLTIP = "The same metric in site-held-out cross-validation: the expected performance at a new site";
const COUNT_COLUMN_TITLE = { regression: "Cases", survival: "Events" }[data.task] ?? "Positives";

class MetricsPanel {
  /** `onSelect` is called with the finding index of a clicked row. */
  constructor(onSelect) {
    this.onSelect = onSelect;
    const firstPlottableIndex = data.splits[0].curves.findIndex((curves, index) => curves && !data.is_chance_level[index]);
    this.findingIndex = Math.max(0, firstPlottableIndex);
    this.splitSelect = getElement("split");
    this.allMetricsCheckbox = getElement("all-metrics");
    setOptions(this.splitSelect, data.splits.map(({ name }, index) => [index, name]));
    this.splitSelect.hidden = data.splits.length < 2;
    this.splitSelect.onchange = this.allMetricsCheckbox.onchange = () => {
      urlState.replaceParams({
        figures: Number(this.splitSelect.value) || null,
        all: this.allMetricsCheckbox.checked ? 1 : null,
      });
      this.render();
    };
    this.allMetricsCheckbox.parentElement.hidden = isValueTask;
    getElement("metrics").hidden = false;
    this.render();
  }

  get split() { return data.splits[this.splitSelect.value]; }

  restoreFromUrl() {
    const splitIndex = urlState.getParam("figures");
    this.splitSelect.value = data.splits[splitIndex] ? splitIndex : 0;
    this.allMetricsCheckbox.checked = urlState.getParam("all") !== null;
    this.render();
  }

  render() {
    const { split } = this;
    getElement("metrics-sample-size").textContent = describeSampleSize(split);
    this.findingRows = renderMetricsTable(getElement("metrics-table"), split, this.allMetricsCheckbox.checked, this.onSelect);
    setChildren(getElement("confusion"), split.confusion ? createConfusionMatrix(split.confusion) : []);
    setChildren(getElement("overall"), createKeyMetrics(split));
    getElement("uncertainty").textContent = describeConfidentCalls(split);
    this.selectFinding(this.findingIndex);
  }

  selectFinding(findingIndex) {
    this.findingIndex = findingIndex;
    this.findingRows.forEach((row, index) => row.classList.toggle("selected", index === findingIndex));
    setChildren(getElement("plots"), createElement("h3", {}, data.findings[findingIndex]), createPlots(this.split, findingIndex));
  }
}

/** Render the model's validation metrics, in a report of other cases. */
function renderValidationMetrics(metrics) {
  getElement("validation-metrics").hidden = false;
  getElement("validation-sample-size").textContent = describeSampleSize(metrics);
  setChildren(getElement("validation-key-metrics"), createKeyMetrics(metrics));
  renderMetricsTable(getElement("validation-table"), metrics, false);
}

function describeSampleSize({ cases, patients, in_sample: isInSample }) {
  return `${isInSample ? "In-sample: " : ""}${formatCount(cases, "case")} of ${formatCount(patients, "patient")}, with 95% CIs`;
}

/** Render a split's metrics into `table`, and return the row of each finding. */
function renderMetricsTable(table, split, shouldShowAll, onSelect) {
  const { findings: metricsByFinding, mean, baselines = {}, by: subgroups = {}, unseen_sites: siteHeldOut } = split;
  const columns = METRIC_SPECS.filter(({ name, isShownByDefault }) =>
    (shouldShowAll || isShownByDefault) && metricsByFinding.some((metrics) => metrics?.[name]));
  if (siteHeldOut && columns.length) {
    columns.splice(1, 0, { name: columns[0].name, title: "Site-held-out", description: SITE_HELD_OUT_TOOLTIP, isSiteHeldOut: true });
  }
  const createCells = (metrics, siteHeldOutMetrics) =>
    columns.map(({ name, isSiteHeldOut }) => createMetricCell((isSiteHeldOut ? siteHeldOutMetrics : metrics)?.[name]));
  const createSecondaryRow = (label, metrics, siteHeldOutMetrics, countContent) =>
    createElement("tr", { className: "secondary" },
      createElement("th", {}, label), createElement("td", {}, countContent), createCells(metrics, siteHeldOutMetrics));

  const headerRow = createElement("tr", {}, createElement("th", {}, "Finding"), createElement("th", {}, COUNT_COLUMN_TITLE),
    columns.map(({ title, description }) => createElement("th", { title: description }, title)));
  const findingRows = metricsByFinding.map((metrics, index) =>
    createElement("tr", { onclick: () => onSelect?.(index) },
      createElement("th", {}, createElement(onSelect ? "button" : "span", { className: "plain" }, data.findings[index]), " ",
        data.is_chance_level[index] && createChanceLevelChip()),
      createElement("td", {}, metrics && createCountContent(metrics)),
      createCells(metrics, siteHeldOut?.findings[data.findings[index]])));
  const meanRow = metricsByFinding.length > 1 && createSecondaryRow("Mean", mean, siteHeldOut?.mean);
  const baselineRows = Object.entries(baselines).map(([name, baseline]) =>
    createSecondaryRow(`Baseline: ${data.baseline_titles[name]}`, baseline.mean));
  const subgroupRows = Object.entries(subgroups).map(([name, subgroup]) =>
    createSecondaryRow(`${split.by_column}: ${name}`, subgroup.mean, null, createElement("small", {}, formatCount(subgroup.cases, "case"))));
  setChildren(table,
    createElement("thead", {}, headerRow),
    createElement("tbody", {}, findingRows, meanRow, baselineRows, subgroupRows));
  return findingRows;
}

function createCountContent({ positives, negatives, events, known: labeledCount }) {
  if (data.task === "regression") return formatInteger(labeledCount);
  const totalCount = labeledCount ?? positives + negatives;
  return [formatInteger(positives ?? events), createElement("small", {}, `of ${formatInteger(totalCount)}`)];
}

/** Return an element for each of the key metrics that the split has. */
function createKeyMetrics(split) {
  const primarySpec = METRIC_SPECS.find(({ name }) => split.mean[name]);
  const isAccuracyPrimary = isMulticlass && split.accuracy;
  const getPrimaryMetric = (metrics) => (isAccuracyPrimary ? metrics?.accuracy : metrics?.mean[primarySpec?.name]);
  const primaryTitle = isAccuracyPrimary ? "Accuracy" : `${split.findings.length > 1 ? "Mean " : ""}${primarySpec?.title}`;
  const taskMetrics = isMulticlass
    ? [["Balanced accuracy", split.balanced_accuracy], ["Mean F1", split.f1], [split.graded ? "Quadratic kappa" : "Kappa", split.kappa]]
    : [["PPV of confident calls", split.called_ppv], ["NPV of confident calls", split.called_npv], ["Confident call rate", split.call_rate]];
  const keyMetrics = [
    [primaryTitle, getPrimaryMetric(split)],
    [`${primaryTitle}, site-held-out`, getPrimaryMetric(split.unseen_sites)],
    ...taskMetrics,
    ["90% interval coverage", split.mean.coverage],
    ["Pointing accuracy", split.mean.pointing],
    [`${primaryTitle}, covariates alone`, getPrimaryMetric(split.baselines?.covariates)],
    ["Gain over covariates", split.mean.scan_gain],
  ];
  return keyMetrics
    .filter(([, metric]) => metric?.value != null)
    .map(([title, { value, low, high, blind: priorBaseline }]) =>
      createElement("span", {}, title, " ", createElement("b", {}, value.toFixed(2)), " ",
        createElement("small", {}, `${low.toFixed(2)}–${high.toFixed(2)}`,
          priorBaseline != null && `; prior baseline ${priorBaseline.toFixed(2)}`)));
}

function createMetricCell(metric) {
  if (metric?.value == null) return createElement("td", { className: "muted" }, "–");
  const { value, low, high, cases: caseCount, p: pValue, blind: priorBaseline } = metric;
  const decimals = Math.abs(value) < 0.0995 ? 3 : 2;
  const interval = low != null && high != null && `${low.toFixed(decimals)}–${high.toFixed(decimals)}`;
  return createElement("td", {}, value.toFixed(decimals), createElement("small", {}, interval),
    caseCount != null && createElement("small", {}, `n = ${formatInteger(caseCount)}`),
    pValue != null && createElement("small", {}, `p = ${pValue.toPrecision(2)}`),
    priorBaseline != null && createElement("small", { className: "prior-baseline", title: PRIOR_BASELINE_TOOLTIP },
      `prior baseline ${priorBaseline.toFixed(2)}`));
}

function describeConfidentCalls({ doubt: uncertainty, called_ppv: ppv, called_npv: npv }) {
  if (uncertainty?.called == null) return "";
  const describePredictiveValue = (metric, call) =>
    (metric?.value == null ? "" : ` ${formatPercent(metric.value)} of ${call} calls are correct.`);
  return `${formatPercent(uncertainty.called)} of calls are confident (not uncertain).` +
    describePredictiveValue(ppv, "positive") + describePredictiveValue(npv, "negative");
}

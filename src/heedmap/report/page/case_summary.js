// The text summary of a case: the prediction, the peak's location, and the validation accuracy of such calls.

function createCaseSummary(prediction, sources) {
  const details = [describePeak(prediction, sources), describeValidation(prediction), describeOtherFindings(prediction)];
  return [createElement("b", {}, describePrediction(prediction)), " ", details.filter(Boolean).join(" ")];
}

function describePrediction({ finding, call, estimate, low, high, isChanceLevel, row, findingIndex }) {
  if (!hasCalls) return `${finding}: ${data.estimate_title.toLowerCase()} ${formatEstimate(estimate)}.`;
  if (isChanceLevel) return `No reliable prediction for ${finding}: the model was not significantly better than chance in validation.`;
  if (data.task === "regression") {
    return `Predicted ${finding}: ${formatEstimate(estimate)} (90% interval ${formatEstimate(low)} to ${formatEstimate(high)}).`;
  }
  if (data.task === "survival") {
    const riskGroup = { high: "High risk", low: "Low risk" }[call] ?? "Uncertain risk group";
    return `${riskGroup}: hazard ratio ${Math.exp(estimate).toPrecision(2)} relative to baseline, for the event “${finding}”.`;
  }
  const probability = `probability ${formatProbability(estimate)}`;
  if (isMulticlass && getPredictions(row)[0].findingIndex === findingIndex) {
    return call === "positive"
      ? `Predicted class: ${finding} (${probability}).`
      : `Most probable class: ${finding} (${probability}). The call is uncertain.`;
  }
  const callTitle = { positive: "Positive", uncertain: "Uncertain" }[call] ?? "Negative";
  return `${callTitle} for ${finding} (${probability}).`;
}

function describePeak({ findingIndex, call, isChanceLevel, isNormalClass }, sources) {
  const source = sources?.find(({ peaks }) => peaks?.[findingIndex]);
  if (!source || isChanceLevel || isNormalClass || call === "negative" || call === "low") return "";
  const { at: position, slice: sliceIndex, confidence } = source.peaks[findingIndex];
  if (!position && sliceIndex == null) return "";
  const frameName = sliceIndex != null ? `slice ${sliceIndex}` : `the ${source.kind === "slide" ? "slide" : "image"}`;
  const locationText = position ? `in the ${describePosition(position)} of ${frameName}` : `on ${frameName}`;
  const sourceSuffix = sources.length > 1 ? ` (${source.role})` : "";
  return `The heatmap peaks ${locationText}${sourceSuffix}, with a confidence of ${formatPercent(confidence)}.`;
}

/** Name the cell of a 3 × 3 grid that contains the point. Left and right are the image's, not the patient's. */
function describePosition([xFraction, yFraction]) {
  const getThird = (fraction) => clamp(Math.floor(3 * fraction), 0, 2);
  const cellNames = [
    ["upper left", "upper center", "upper right"],
    ["left", "center", "right"],
    ["lower left", "lower center", "lower right"],
  ];
  return cellNames[getThird(yFraction)][getThird(xFraction)];
}

function describeValidation({ row, findingIndex, call, isChanceLevel }) {
  const metrics = data.is_validation ? data.splits[data.splits.length > 1 ? cohort.folds[row] : 0] : data.validation_metrics;
  if (isChanceLevel || !metrics) return "";
  const formatProportion = ({ value, low, high }) => `${formatPercent(value)} (${formatPercent(low)} to ${formatPercent(high)})`;
  const [metricName, describeMetric] = {
    regression: ["mae", ({ value }) => `the mean absolute error was ${formatValue(Number(value.toPrecision(3)))}`],
    survival: ["c_index", ({ value }) => `${formatPercent(value)} of patient pairs were ranked correctly (C-index)`],
  }[data.task] ?? {
    positive: ["called_ppv", (metric) => `${formatProportion(metric)} of positive calls were correct`],
    negative: ["called_npv", (metric) => `${formatProportion(metric)} of negative calls were correct`],
    uncertain: ["present_if_uncertain", (metric) => `${formatProportion(metric)} of cases with an uncertain call were positive`],
  }[call] ?? [];
  const metric = metrics.findings[findingIndex]?.[metricName];
  return metric?.value == null ? "No validation metric is available for this call." : `In validation, ${describeMetric(metric)}.`;
}

function describeOtherFindings(prediction) {
  if (data.is_exclusive || isValueTask) return "";
  const sentences = [["positive", "Also positive"], ["uncertain", "Uncertain"]].map(([call, title]) => {
    const names = truncateNames(listOtherFindings(prediction, call));
    return names.length ? `${title}: ${names.join(", ")}.` : "";
  });
  return sentences.filter(Boolean).join(" ");
}

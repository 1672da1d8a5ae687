// SVG plots of the selected finding, for each task type. Plot coordinates range from 0 to 1.

const PLOT_AREA = { left: 42, top: 8, size: 180 };

function createPlots(split, findingIndex) {
  if (data.task === "regression") return createScatterPlot(split.curves[0]?.scatter ?? []);
  if (data.task === "survival") return createKaplanMeierPlot(split.findings[0]);
  return createClassificationPlots(split, findingIndex);
}

/** Return the children of the confusion matrix's <table>. */
function createConfusionMatrix(counts) {
  const createRow = (rowCounts, trueIndex) => createElement("tr", {},
    createElement("th", {}, data.findings[trueIndex]),
    rowCounts.map((count, predictedIndex) =>
      createElement("td", { className: trueIndex === predictedIndex ? "diagonal" : "" }, formatInteger(count))));
  return [
    createElement("caption", {}, "Rows: true class. Columns: predicted class."),
    createElement("tr", {}, createElement("td"), data.findings.map((name) => createElement("th", {}, name))),
    ...counts.map(createRow),
  ];
}

function createScatterPlot(points) {
  if (!points.length) return null;
  const values = points.flat();
  const limits = [Math.min(...values), Math.max(...values)];
  const normalize = (value) => (value - limits[0]) / (limits[1] - limits[0] || 1);
  const dots = points.map(([x, y]) =>
    createSvgElement("circle", { class: "dot", cx: toSvgX(normalize(x)), cy: toSvgY(normalize(y)), r: 1.3 }));
  return createPlot("Predicted vs. observed", { label: "Observed", limits }, { label: "Predicted", limits },
    createDiagonal(), dots);
}

function createKaplanMeierPlot({ risk_groups: groups, log_rank_p: pValue }) {
  const maxTime = Math.max(...Object.values(groups).flatMap(({ time }) => time));
  const roundingStep = 2 * 10 ** Math.floor(Math.log10(maxTime) - 1);
  const timeLimit = Math.ceil(maxTime / roundingStep) * roundingStep;
  const curves = Object.entries(groups).map(([name, { time: times, survival }]) => {
    const steps = times.flatMap((time, index) =>
      [[time / timeLimit, survival[index - 1] ?? 1], [time / timeLimit, survival[index]]]);
    return createPolyline([[0, 1], ...steps], `primary ${name}`);
  });
  const legendItems = Object.entries(groups).map(([name, { patients, events }]) =>
    createElement("span", { className: name },
      `${name} risk: ${formatCount(patients, "patient")}, ${formatCount(events, "event")}. `));
  return [
    timeLimit > 0 &&
      createPlot("Kaplan–Meier", { label: "Time", limits: [0, timeLimit] }, { label: "Survival probability" }, curves),
    createElement("p", {}, legendItems,
      pValue != null && `Log-rank p ${pValue < 0.001 ? "< 0.001" : `= ${pValue.toPrecision(2)}`}. `,
      "The risk cutoff was determined in training."),
  ];
}

function createClassificationPlots({ curves: curvesByFinding, findings: metricsByFinding }, findingIndex) {
  const curves = curvesByFinding[findingIndex];
  if (!curves) return createElement("p", { className: "muted" }, "Plots require both positive and negative cases.");
  const otherRocCurves = curvesByFinding
    .filter((other) => other && other !== curves)
    .map((other) => createPolyline(other.roc, "secondary"));
  const sensitivity = metricsByFinding[findingIndex]?.sensitivity?.value;
  const specificity = metricsByFinding[findingIndex]?.specificity?.value;
  const maxBinCount = Math.max(...curves.calibration.map(([, , count]) => count));
  const binMarkers = curves.calibration.map(([x, y, count]) =>
    createMarker(x, y, 2.5 + 4.5 * Math.sqrt(count / maxBinCount), formatCount(count, "case")));
  return [
    createPlot("ROC", { label: "1 − specificity" }, { label: "Sensitivity" },
      createDiagonal(), otherRocCurves, createPolyline(curves.roc, "primary"),
      sensitivity != null && specificity != null &&
        createMarker(1 - specificity, sensitivity, 4, "Operating point at the model's threshold")),
    createPlot("Precision–recall", { label: "Recall" }, { label: "Precision" },
      createPolyline([[0, curves.prevalence], [1, curves.prevalence]], "reference"),
      createPolyline(curves.precision, "primary")),
    createPlot("Calibration", { label: "Predicted probability" }, { label: "Fraction of positives" },
      createDiagonal(), createPolyline(curves.calibration, "calibration"), binMarkers),
    createElement("ul", { className: "plot-legend" },
      createElement("li", { className: "primary" }, data.findings[findingIndex]),
      otherRocCurves.length && createElement("li", { className: "secondary" }, "other findings"),
      createElement("li", { className: "reference" }, "chance, or perfect calibration"),
      createElement("li", { className: "point" }, "operating point; calibration bin")),
  ];
}

const toSvgX = (x) => PLOT_AREA.left + x * PLOT_AREA.size;
const toSvgY = (y) => PLOT_AREA.top + (1 - y) * PLOT_AREA.size;
const createDiagonal = () => createPolyline([[0, 0], [1, 1]], "reference");

function createPolyline(points, className) {
  return createSvgElement("polyline", { class: className, points: points.map(([x, y]) => [toSvgX(x), toSvgY(y)]) });
}

function createMarker(x, y, radius, tooltip) {
  return createSvgElement("circle", { cx: toSvgX(x), cy: toSvgY(y), r: radius }, createSvgElement("title", {}, tooltip));
}

/** An axis is { label, limits }. The limits default to [0, 1], and affect only the tick labels. */
function createPlot(title, xAxis, yAxis, ...elements) {
  const formatTick = ({ limits: [min, max] = [0, 1] }, position) =>
    `${Number((min + position * (max - min)).toPrecision(3))}`;
  const gridLines = [0, 0.25, 0.5, 0.75, 1].flatMap((position) => [
    createPolyline([[position, 0], [position, 1]], "grid"),
    createPolyline([[0, position], [1, position]], "grid"),
  ]);
  const tickLabels = [0, 0.5, 1].flatMap((position) => [
    createSvgElement("text", { x: toSvgX(position), y: toSvgY(0) + 14 }, formatTick(xAxis, position)),
    createSvgElement("text", { x: toSvgX(0) - 13, y: toSvgY(position) + 4 }, formatTick(yAxis, position)),
  ]);
  return createElement("figure", {}, createElement("figcaption", {}, title),
    createSvgElement("svg", { viewBox: "0 0 232 222", role: "img", "aria-label": title },
      gridLines, tickLabels, elements.flat(),
      createSvgElement("text", { x: toSvgX(0.5), y: 218 }, xAxis.label),
      createSvgElement("text", { transform: `translate(11 ${toSvgY(0.5)}) rotate(-90)` }, yAxis.label)));
}

// A bar chart of one value per slice or row, in the heatmap's colors. The y axis is fitted to the case.

const PROFILE_MARGIN = { left: 48, right: 12, top: 12, bottom: 36 };
const Y_PADDING_CODES = 12;

class ProfileChart {
  /** `formatTick(index)` returns an instance's label. `onSelect(index)` is called on a click or drag. */
  constructor(instanceCount, { axisLabel, formatTick, onSelect }) {
    Object.assign(this, { instanceCount, axisLabel, formatTick });
    this.canvas = createElement("canvas", { className: "profile" });
    this.canvas.onpointerdown = this.canvas.onpointermove = (event) => {
      const index = Math.floor(((event.offsetX - PROFILE_MARGIN.left) / this.width) * instanceCount);
      if (event.buttons) onSelect(clamp(index, 0, instanceCount - 1));
    };
  }

  get width() { return this.canvas.clientWidth - PROFILE_MARGIN.left - PROFILE_MARGIN.right; }
  get height() { return this.canvas.clientHeight - PROFILE_MARGIN.top - PROFILE_MARGIN.bottom; }

  toX(index) { return PROFILE_MARGIN.left + ((index + 0.5) / this.instanceCount) * this.width; }

  /** `annotationMask` has one boolean per slice: whether it is annotated with the finding. */
  draw(colorScale, codes, selectedIndex, annotationMask) {
    const context = prepareContext(this.canvas);
    const [minCode, maxCode] = computeCodeRange(codes, colorScale.zeroCode);
    const yMin = Math.max(minCode - Y_PADDING_CODES, 0);
    const yMax = Math.min(maxCode + Y_PADDING_CODES, colorScale.maxCode);
    const toY = (code) => PROFILE_MARGIN.top + ((yMax - code) / (yMax - yMin)) * this.height;
    const visibleTicks = colorScale.ticks.filter(([code]) => yMin <= code && code <= yMax);
    this.drawAnnotationBands(context, annotationMask);
    this.drawAxes(context, visibleTicks, colorScale.zeroCode, toY, annotationMask.includes(true));
    context.fillRect(this.toX(selectedIndex) - 0.5, PROFILE_MARGIN.top, 1, this.height);
    this.drawBars(context, colorScale, codes, toY);
    if (this.instanceCount <= this.width / 2) {
      Object.assign(context, { strokeStyle: getThemeColor("text"), lineWidth: 1.5, lineJoin: "round" });
      context.stroke(createPath(Array.from(codes, (code, index) => [this.toX(index), toY(code)])));
    }
    context.fillStyle = getThemeColor("text");
    context.arc(this.toX(selectedIndex), toY(codes[selectedIndex]), 4, 0, 2 * Math.PI);
    context.fill();
  }

  /** A bar that aggregates several instances shows their minimum and maximum, so an outlier stays visible. */
  drawBars(context, colorScale, codes, toY) {
    const barCount = Math.min(this.instanceCount, Math.floor(this.width / 2));
    const barWidth = this.width / barCount;
    const gap = barWidth > 5 ? 1 : 0;
    for (let barIndex = 0; barIndex < barCount; barIndex++) {
      const [start, end] = [barIndex, barIndex + 1].map((edge) => Math.floor((edge * this.instanceCount) / barCount));
      const left = PROFILE_MARGIN.left + barIndex * barWidth + gap;
      for (const code of computeCodeRange(codes.subarray(start, end), colorScale.zeroCode)) {
        context.fillStyle = colorScale.toCssColor(code, 0.85);
        context.fillRect(left, toY(code), barWidth - 2 * gap, toY(colorScale.zeroCode) - toY(code));
      }
    }
  }

  drawAnnotationBands(context, annotationMask) {
    const bandWidth = this.width / this.instanceCount;
    context.fillStyle = getThemeColor("annotated");
    annotationMask.forEach((isAnnotated, index) => {
      if (isAnnotated) context.fillRect(this.toX(index) - bandWidth / 2, PROFILE_MARGIN.top, bandWidth + 0.5, this.height);
    });
  }

  drawAxes(context, yTicks, zeroCode, toY, hasAnnotations) {
    Object.assign(context, { textAlign: "right", textBaseline: "middle" });
    for (const [code, label] of yTicks) {
      context.fillStyle = getThemeColor(code === zeroCode ? "subtle" : "divider");
      context.fillRect(PROFILE_MARGIN.left, Math.round(toY(code)), this.width, 1);
      context.fillStyle = getThemeColor("muted");
      context.fillText(label, PROFILE_MARGIN.left - 6, toY(code));
    }
    const bottom = PROFILE_MARGIN.top + this.height;
    const axisLabel = hasAnnotations ? `${this.axisLabel} (green: annotated)` : this.axisLabel;
    context.textAlign = "center";
    context.fillText(axisLabel, PROFILE_MARGIN.left + this.width / 2, bottom + 27);
    const lastIndex = this.instanceCount - 1;
    for (const index of new Set(range(5).map((quartile) => Math.round((quartile * lastIndex) / 4)))) {
      context.textAlign = index && index === lastIndex ? "right" : "center";
      context.fillText(this.formatTick(index), this.toX(index), bottom + 11);
    }
  }
}

/** Return [min, max] of `codes` and `zeroCode`. */
function computeCodeRange(codes, zeroCode) {
  return [
    codes.reduce((min, code) => Math.min(min, code), zeroCode),
    codes.reduce((max, code) => Math.max(max, code), zeroCode),
  ];
}

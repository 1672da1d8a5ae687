// Color scales, and the conversion of stored color codes to pixels.
// A grid is { shape: [rowCount, columnCount], codes }, with the codes in row-major order.

const EMPTY_CODE = -1;
const MIN_UPSAMPLED_SIZE = 512;

class ColorScale {
  /** `packedScale` is the result of `pack_color_scale` in serialization.py. */
  constructor(packedScale) {
    Object.assign(this, packedScale);
    this.values = unpackArray(packedScale.values, Float32Array);
    this.colors = unpackArray(packedScale.colors);
    this.palette = new Uint32Array(this.colors.buffer); // One RGBA pixel per code.
    this.maxCode = this.values.length - 1;
  }

  toCssColor(code, minAlpha = 0) {
    const [red, green, blue, alpha] = this.colors.subarray(4 * code);
    return `rgb(${red} ${green} ${blue} / ${Math.max(alpha / 255, minAlpha)})`;
  }

  /** Format a code's value with two significant digits, because the quantization step is a few percent. */
  formatCode(code) {
    if (code === this.zeroCode) return "0";
    const magnitude = Math.abs(Number(this.values[code].toPrecision(2)));
    const sign = this.zeroCode === 0 ? "" : code > this.zeroCode ? "+" : "−";
    const isClipped = magnitude > 1 && (code === 0 || code === this.maxCode);
    return `${isClipped ? "beyond " : ""}${sign}${magnitude}`;
  }

  createLegend() {
    const stops = range(this.maxCode + 1).map((code) => this.toCssColor(code));
    const ticks = this.ticks.map(([code, label]) =>
      createElement("i", { style: `left: ${(100 * code) / this.maxCode}%` }, label));
    const colorbar = createElement("span", { className: "colorbar", style: `background: linear-gradient(90deg, ${stops})` }, ticks);
    return createElement("span", { className: "legend", title: this.title }, this.endLabels[0], colorbar, this.endLabels[1]);
  }
}

const LAYER_SCALES = data.layer_scales.map((packedScale) => new ColorScale(packedScale));
const NORMAL_CLASS_SCALE = new ColorScale(data.normal_class_scale);
const RELEVANCE_SCALE = new ColorScale(data.relevance_scale);

/** Return a grid from one code and one (column, row) pair in `cells` per instance. Overlaps take the maximum. */
function rasterizeCodes({ shape: [rowCount, columnCount], span }, cells, codes) {
  const gridCodes = new Int16Array(rowCount * columnCount).fill(EMPTY_CODE);
  codes.forEach((code, instance) => {
    const topLeftOffset = cells[2 * instance + 1] * columnCount + cells[2 * instance];
    for (let y = 0; y < span; y++) {
      const rowOffset = topLeftOffset + y * columnCount;
      for (let offset = rowOffset; offset < rowOffset + span; offset++) {
        if (code > gridCodes[offset]) gridCodes[offset] = code;
      }
    }
  });
  return { shape: [rowCount, columnCount], codes: gridCodes };
}

/** Upsample bilinearly. Interpolating codes rather than colors keeps every pixel's color on the scale. */
function upsampleGrid({ shape: [rowCount, columnCount], codes }) {
  const factor = Math.ceil(MIN_UPSAMPLED_SIZE / Math.max(rowCount, columnCount));
  const computeNeighbors = (count) => range(count * factor).map((index) => {
    const position = clamp((index + 0.5) / factor - 0.5, 0, count - 1);
    return [Math.floor(position), Math.ceil(position), position % 1];
  });
  const interpolate = (start, end, weight) => start + (end - start) * weight;
  const columnNeighbors = computeNeighbors(columnCount);
  const upsampledCodes = new Int16Array(rowCount * columnCount * factor ** 2);
  let offset = 0;
  for (const [upperRow, lowerRow, yWeight] of computeNeighbors(rowCount)) {
    const rowCodes = range(columnCount).map((x) =>
      interpolate(codes[upperRow * columnCount + x], codes[lowerRow * columnCount + x], yWeight));
    for (const [leftColumn, rightColumn, xWeight] of columnNeighbors) {
      upsampledCodes[offset++] = Math.round(interpolate(rowCodes[leftColumn], rowCodes[rightColumn], xWeight));
    }
  }
  return { shape: [rowCount * factor, columnCount * factor], codes: upsampledCodes };
}

/** Return a canvas with one pixel per grid cell. */
function renderGrid({ shape: [height, width], codes }, palette) {
  const imageData = new ImageData(width, height);
  const pixels = new Uint32Array(imageData.data.buffer);
  for (let offset = 0; offset < codes.length; offset++) {
    if (codes[offset] !== EMPTY_CODE) pixels[offset] = palette[codes[offset]];
  }
  const canvas = createElement("canvas", { width, height });
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  return canvas;
}

/** Return a canvas with the packed relevance map of a slice or tile. */
function renderRelevanceMap({ shape, codes }) {
  return renderGrid(upsampleGrid({ shape, codes: unpackArray(codes) }), RELEVANCE_SCALE.palette);
}

async function decodeImage(base64, format = "jpeg") {
  if (!base64) return null;
  const image = createElement("img", { src: `data:image/${format};base64,${base64}` });
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror }));
  return image;
}

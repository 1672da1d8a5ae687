// The two views of a source: instances on a plane, or instances in a sequence.
//
// A view has `mainElement`, `sideElements`, `hint`, `hasOverlay`, `draw()`, and `load()`, which is called
// when the finding or the layer changes. `source` is as in case_scripts.py. `displayState` is shared with
// `CasePage`, and holds the finding index, the layer index and the values of the controls.

const TISSUE_PALETTE = new Uint32Array(256).fill(0xffd9d9d9); // Opaque gray for every code.

class SourceView {
  constructor(source, displayState) {
    Object.assign(this, { source, displayState, topInstances: [], regions: [] });
    this.codesByLayer = source.maps.map((packedCodes) => unpackArray(packedCodes));
  }

  get colorScale() {
    const { layerIndex, findingIndex } = this.displayState;
    return !layerIndex && data.is_normal_class[findingIndex] ? NORMAL_CLASS_SCALE : LAYER_SCALES[layerIndex];
  }

  /** One color code per instance, for the selected layer and finding. */
  get codes() {
    const { layerIndex, findingIndex } = this.displayState;
    const start = findingIndex * this.source.count;
    return this.codesByLayer[layerIndex].subarray(start, start + this.source.count);
  }

  get peak() {
    const { findingIndex } = this.displayState;
    return data.is_chance_level[findingIndex] ? null : this.source.peaks?.[findingIndex];
  }

  get hasRelevanceMaps() { return this.topInstances.some(({ map }) => map); }

  /** Draw the annotated masks, the peak and its region. Their coordinates are fractions of the frame's size. */
  drawContoursAndPeak(context, scale, frameIndex) {
    const { maskContours, isPeakVisible } = this.displayState;
    const toSourcePoint = (point) => point.map((fraction, axis) => fraction * this.viewport.size[axis]);
    for (const contour of maskContours) {
      if (contour.frameIndex !== frameIndex) continue;
      drawPolygon(context, scale, contour.points.map(toSourcePoint), { color: ANNOTATION_COLOR });
    }
    if (!isPeakVisible || !this.peak?.at) return;
    for (const points of this.peak.region[frameIndex] ?? []) {
      drawPolygon(context, scale, points.map(toSourcePoint), { isDashed: true, lineWidth: 1 });
    }
    if ((this.peak.slice ?? 0) === frameIndex) drawCross(context, scale, toSourcePoint(this.peak.at));
  }

  /** Load the top instances, and return a heading and a gallery of buttons. Each callback takes an instance. */
  async createGallery(title, { loadImage, renderOverlay, formatLabel, onSelect }) {
    const topInstances = await Promise.all(this.source.top[this.displayState.findingIndex].map(async (instance) => ({
      ...instance,
      image: await loadImage(instance),
      overlay: renderOverlay(instance),
    })));
    const buttons = topInstances.map((instance) => {
      const { width, height } = instance.image ?? {};
      instance.canvas = instance.image && createElement("canvas", { width, height });
      const value = createElement("b", {}, this.colorScale.formatCode(this.codes[instance.index]));
      return createElement("button", { onclick: () => onSelect(instance) },
        instance.canvas, createElement("span", {}, formatLabel(instance), value));
    });
    this.topInstances = topInstances;
    return [createElement("h3", {}, title), createElement("div", { className: "gallery" }, buttons)];
  }

  drawGallery() {
    for (const { canvas, image, overlay } of this.topInstances) {
      if (!canvas) continue;
      const context = canvas.getContext("2d");
      const box = [0, 0, canvas.width, canvas.height];
      drawImage(context, image, box);
      drawImage(context, overlay, box, this.displayState.opacity);
    }
  }
}

/** The patches of an image, or the tiles of a slide. */
class PlanarView extends SourceView {
  hint = "Scroll to zoom, drag to pan, double-click to fit.";
  hasOverlay = true;

  constructor(source, displayState, caseId, sourceIndex) {
    super(source, displayState);
    this.isSlide = source.kind === "slide";
    if (this.isSlide && isServed && source.frames.length) {
      this.tileLayer = new TileLayer(caseId, sourceIndex, source.size, () => this.viewport.draw());
    }
    this.cells = unpackArray(source.raster.cells, Uint16Array);
    this.viewport = new CanvasViewport(source.size, {
      drawContent: (context, scale) => this.drawContent(context, scale),
      getCaption: (point) => this.getCaption(point),
      mpp: source.mpp,
      dragTool: displayState.editor,
    });
    this.mainElement = this.viewport.element;
  }

  async load() {
    this.image ??= await decodeImage(this.source.frames[0]);
    this.tissueMask ??= await decodeImage(this.source.mask, "png");
    this.grid = rasterizeCodes(this.source.raster, this.cells, this.codes);
    this.overlay = renderGrid(this.isSlide ? this.grid : upsampleGrid(this.grid), this.colorScale.palette);
    if (!this.image) this.placeholderImage ??= renderGrid(this.grid, TISSUE_PALETTE);
    if (!this.isSlide) return;
    this.regions = await Promise.all((this.source.regions ?? []).map(async ([x, y, side, jpeg]) => ({
      box: [x - side / 2, y - side / 2, x + side / 2, y + side / 2],
      image: await decodeImage(jpeg),
    })));
    this.sideElements = await this.createGallery("Top tiles", {
      loadImage: (tile) => decodeImage(tile.picture),
      renderOverlay: (tile) => tile.map && renderRelevanceMap(tile.map),
      formatLabel: (tile) => tile.centre.map(Math.round).join(", "),
      onSelect: (tile) => this.viewport.zoomToPoint(tile.centre, (this.regions.length ? 5 : 3) * this.source.step[0]),
    });
  }

  draw() {
    this.viewport.draw();
    this.drawGallery();
  }

  drawContent(context, scale) {
    const { opacity, isTissueMaskVisible, editor } = this.displayState;
    const sourceBox = [0, 0, ...this.source.size];
    const rasterBox = this.source.raster.box;
    drawImage(context, this.image, sourceBox);
    for (const region of this.regions) drawImage(context, region.image, region.box);
    for (const tile of this.topInstances) drawImage(context, tile.image, this.getTileBox(tile.centre, 0));
    this.tileLayer?.draw(context, this.viewport);
    if (isTissueMaskVisible) {
      context.globalCompositeOperation = "multiply";
      drawImage(context, this.tissueMask, sourceBox, 0.55);
      context.globalCompositeOperation = "source-over";
    }
    // Slides use nearest-neighbor sampling, unless cells are smaller than a pixel and some would be skipped.
    const cellScreenSize = (scale * (rasterBox[2] - rasterBox[0])) / this.overlay.width;
    context.imageSmoothingEnabled = !this.isSlide || cellScreenSize < 1;
    drawImage(context, this.placeholderImage, rasterBox);
    // The overlay fades at high zoom, so that the tissue remains legible.
    const opacityFactor = this.isSlide ? clamp(1.1 - (scale * this.source.step[0]) / 300, 0.55, 1) : 1;
    drawImage(context, this.overlay, rasterBox, opacity * opacityFactor);
    context.imageSmoothingEnabled = true;
    for (const tile of this.topInstances) drawBox(context, 2 * scale, this.getTileBox(tile.centre, 5 / scale));
    this.drawContoursAndPeak(context, scale, 0);
    editor.drawBoxes(context, scale);
  }

  /** Return the box of the tile centered at [x, y]. `minHalfSize` keeps it visible at low zoom. */
  getTileBox([x, y], minHalfSize) {
    const [halfWidth, halfHeight] = this.source.step.map((side) => Math.max(side / 2, minHalfSize));
    return [x - halfWidth, y - halfHeight, x + halfWidth, y + halfHeight];
  }

  getCaption(point) {
    if (!point || !this.grid) return "";
    const { box: [left, top, right, bottom], shape: [rowCount, columnCount] } = this.source.raster;
    const [x, y] = point;
    if (x < left || x >= right || y < top || y >= bottom) return "";
    const row = Math.floor(((y - top) / (bottom - top)) * rowCount);
    const column = Math.floor(((x - left) / (right - left)) * columnCount);
    const code = this.grid.codes[row * columnCount + column];
    const position = `x ${Math.floor(x)}, y ${Math.floor(y)}`;
    return code === EMPTY_CODE ? position : `${this.colorScale.title} ${this.colorScale.formatCode(code)} at ${position}`;
  }
}

/** The slices of a volume, or feature rows without coordinates. Without images, the profile is the main element. */
class SequenceView extends SourceView {
  constructor(source, displayState) {
    super(source, displayState);
    this.instanceNoun = source.kind === "volume" ? "Slice" : "Row";
    this.hasOverlay = source.frames.length > 0;
    this.hint = this.hasOverlay
      ? "Scroll or press ↑ ↓ to change the slice. Ctrl-scroll to zoom."
      : "Click the plot, or press ↑ ↓, to read a value.";
    this.sliceCodes = source.planes && unpackArray(source.planes.codes);
    this.profile = new ProfileChart(source.count, {
      axisLabel: this.instanceNoun,
      formatTick: (index) => this.toSliceIndex(index),
      onSelect: (index) => this.selectInstance(index),
    });
    this.caption = createElement("span", { className: "caption" });
  }

  /** Return an instance's slice or row index. It is zero-based, as in the evidence files. */
  toSliceIndex(index) { return this.source.slices?.[index] ?? index; }

  loadFrame(index) { return decodeImage(this.source.frames[this.toSliceIndex(index)]); }

  stepInstance(offset) { return this.selectInstance(clamp(this.requestedIndex + offset, 0, this.source.count - 1)); }

  /** Only layer 0, the score, has a heatmap within each slice. */
  renderOverlay(index) {
    const { layerIndex, findingIndex } = this.displayState;
    if (!this.sliceCodes || layerIndex) return null;
    const { shape } = this.source.planes;
    const cellCount = shape[0] * shape[1];
    const start = (findingIndex * this.source.count + index) * cellCount;
    const codes = this.sliceCodes.subarray(start, start + cellCount);
    return renderGrid(upsampleGrid({ shape, codes }), this.colorScale.palette);
  }

  async selectInstance(index) {
    this.requestedIndex = index;
    const image = await this.loadFrame(index);
    if (index !== this.requestedIndex) return;
    Object.assign(this, { selectedIndex: index, image });
    urlState.replaceParams({ slice: index });
    if (this.displayState.editor.view === this) this.draw();
  }

  /** Select `initialIndex` if it is valid. Otherwise keep the selection, or select a new finding's top instance. */
  async load(initialIndex) {
    const { findingIndex } = this.displayState;
    const gallery = await this.createGallery(`Top ${this.instanceNoun.toLowerCase()}s`, {
      loadImage: ({ index }) => this.loadFrame(index),
      renderOverlay: ({ index }) => this.renderOverlay(index),
      formatLabel: ({ index }) => `${this.instanceNoun} ${this.toSliceIndex(index)}`,
      onSelect: ({ index }) => this.selectInstance(index),
    });
    if (Number.isInteger(initialIndex) && initialIndex >= 0 && initialIndex < this.source.count) {
      await this.selectInstance(initialIndex);
    } else {
      await this.selectInstance(findingIndex === this.loadedFindingIndex ? this.selectedIndex : this.topInstances[0].index);
    }
    this.loadedFindingIndex = findingIndex;
    const heading = createElement("h3", {}, `${this.colorScale.title} by slice`);
    this.sideElements = this.hasOverlay ? [heading, this.profile.canvas, ...gallery] : gallery;
    if (this.hasOverlay) {
      this.viewport ??= new CanvasViewport([this.image.width, this.image.height], {
        drawContent: (context, scale) => this.drawContent(context, scale),
        getCaption: () => this.getCaption(),
        onScroll: (offset) => this.stepInstance(offset),
      });
    }
    this.mainElement ??= this.viewport?.element ??
      createElement("div", { className: "frame light" }, this.profile.canvas, this.caption);
  }

  draw() {
    const { areAnnotationsVisible, editor } = this.displayState;
    this.annotationMask = areAnnotationsVisible && this.source.slices ? editor.sourceSliceMask : [];
    this.profile.draw(this.colorScale, this.codes, this.selectedIndex, this.annotationMask);
    this.caption.textContent = this.getCaption();
    this.viewport?.draw();
    this.drawGallery();
  }

  /** A layer with one value per slice is drawn as a colored border. */
  drawContent(context, scale) {
    const { layerIndex, opacity } = this.displayState;
    const box = [0, 0, ...this.viewport.size];
    drawImage(context, this.image, box);
    drawImage(context, this.renderOverlay(this.selectedIndex), box, opacity);
    this.drawContoursAndPeak(context, scale, this.selectedIndex);
    if (!layerIndex) return;
    const lineWidth = 6 / scale;
    const strokeStyle = this.colorScale.toCssColor(this.codes[this.selectedIndex]);
    Object.assign(context, { globalAlpha: opacity, strokeStyle, lineWidth });
    context.strokeRect(lineWidth / 2, lineWidth / 2, box[2] - lineWidth, box[3] - lineWidth);
  }

  getCaption() {
    const sliceIndex = this.toSliceIndex(this.selectedIndex);
    const filename = this.source.names?.[sliceIndex];
    const label = `${this.instanceNoun} ${sliceIndex}${filename ? ` (file ${filename})` : ""}`;
    const value = `${this.colorScale.title} ${this.colorScale.formatCode(this.codes[this.selectedIndex])}`;
    return `${label} · ${value}${this.annotationMask?.[this.selectedIndex] ? " · annotated" : ""}`;
  }
}

function createSourceView(source, displayState, caseId, sourceIndex) {
  return source.raster ? new PlanarView(source, displayState, caseId, sourceIndex) : new SequenceView(source, displayState);
}

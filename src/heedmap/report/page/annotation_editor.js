// Mouse and keyboard editing of the open case's boxes, slice labels and case labels.
// A stored box is [xmin, ymin, xmax, ymax, sourceIndex], in source pixels. A draft box has no source index.

const ANNOTATION_COLOR = "#4ade80";
// Fractions of the source's longer side.
const DEFAULT_BOX_HALF_SIZE = 0.07;
const ARROW_KEY_STEP = 0.015;
const DIRECTIONS_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class AnnotationEditor {
  constructor(casePage) {
    this.casePage = casePage;
    this.draftBox = null;
  }

  get prediction() { return this.casePage.prediction; }
  get view() { return this.casePage.view; }
  get boxes() { return this.getEntry("boxes") ?? []; }
  get canLabelSlices() { return Boolean(annotationStore && this.view?.source.slices); }

  get canDrawBoxes() {
    return Boolean(annotationStore && this.view?.source.raster && (this.view.source.unit ?? "pixels") === "pixels");
  }

  /** One character per slice, over all of the case's sources: "1", "0", or "?" for unknown. */
  get sliceLabels() { return this.getEntry("slices") ?? "?".repeat(this.casePage.frameCount); }

  /** One boolean per slice of the selected source: whether it is labeled positive or has a mask. */
  get sourceSliceMask() {
    const { sliceLabels, casePage: { frameOffset, maskContours } } = this;
    const maskedFrames = new Set(maskContours.map(({ frameIndex }) => frameIndex));
    return range(this.view.source.count).map((index) => sliceLabels[frameOffset + index] === "1" || maskedFrames.has(index));
  }

  getEntry(kind) { return annotationStore?.getEntry(kind, this.prediction.caseId, this.prediction.findingIndex); }

  /** `shouldLabelPresent` also sets the case's label, because training ignores annotations of absent findings. */
  saveEntry(kind, value, { shouldLabelPresent = true } = {}) {
    annotationStore.setEntry(kind, this.prediction.caseId, this.prediction.findingIndex, value);
    if (shouldLabelPresent) annotationStore.setLabel(this.prediction, "present");
    this.casePage.refreshAnnotations();
  }

  /** The bounding box of the probable region around the peak, or else a square at the peak or the view's center. */
  get suggestedBox() {
    const { size, peaks, step } = this.view.source;
    const peak = peaks?.[this.prediction.findingIndex];
    const halfSize = this.view.isSlide ? 1.5 * step[0] : DEFAULT_BOX_HALF_SIZE * Math.max(...size);
    const [x, y] = peak?.x == null ? this.view.viewport.center : [peak.x, peak.y];
    const regionBox = (peak?.region?.[0] ?? [])
      .map((contour) => computeBoundingBox(contour.map((point) => [point[0] * size[0], point[1] * size[1]])))
      .find(([left, top, right, bottom]) => left <= x && x <= right && top <= y && y <= bottom);
    return regionBox ?? [x - halfSize, y - halfSize, x + halfSize, y + halfSize];
  }

  acceptPeak() {
    if (this.canDrawBoxes) this.saveBox(this.suggestedBox);
    const peak = this.canLabelSlices && this.view.source.peaks[this.prediction.findingIndex];
    if (peak) this.setSliceLabels([peak.slice, ...Object.keys(peak.region ?? {}).map(Number)], "1");
  }

  startDraft() {
    if (!this.canDrawBoxes) return;
    this.draftBox = this.suggestedBox;
    this.casePage.refreshAnnotations();
  }

  cancelDraft() {
    this.draftBox = null;
    this.casePage.refreshAnnotations();
  }

  /** Clip `box` to the source, round it to pixels, and save it unless it is a duplicate. */
  saveBox(box = this.draftBox) {
    const [width, height] = this.view.source.size;
    const maxCoordinates = [width - 1, height - 1, width, height];
    const coordinates = box.map((coordinate, index) => Math.round(clamp(coordinate, 0, maxCoordinates[index])));
    const [left, top, right, bottom] = coordinates;
    const storedBox = [left, top, Math.max(right, left + 1), Math.max(bottom, top + 1), this.casePage.sourceIndex];
    this.draftBox = null;
    if (this.boxes.some((other) => `${other}` === `${storedBox}`)) return this.casePage.refreshAnnotations();
    this.saveEntry("boxes", [...this.boxes, storedBox]);
  }

  /** Labeling a slice implies that the scan was reviewed, so its unknown slices become negative. */
  setSliceLabels(sliceIndices, label) {
    const labels = [...this.sliceLabels.replaceAll("?", "0")];
    for (const index of sliceIndices) labels[this.casePage.frameOffset + index] = label;
    const hasPositive = labels.includes("1");
    this.saveEntry("slices", hasPositive ? labels.join("") : "?".repeat(labels.length), { shouldLabelPresent: hasPositive });
  }

  toggleSliceLabel() {
    if (!this.canLabelSlices) return;
    const { selectedIndex } = this.view;
    const isPositive = this.sliceLabels[this.casePage.frameOffset + selectedIndex] === "1";
    this.setSliceLabels([selectedIndex], isPositive ? "0" : "1");
  }

  /** Remove all of the case's slice labels, or the selected source's last box. */
  removeAnnotation() {
    const options = { shouldLabelPresent: false };
    if (this.canLabelSlices) return this.saveEntry("slices", "?".repeat(this.casePage.frameCount), options);
    const lastIndex = this.boxes.findLastIndex((box) => box[4] === this.casePage.sourceIndex);
    if (lastIndex >= 0) this.saveEntry("boxes", this.boxes.filter((_, index) => index !== lastIndex), options);
  }

  setLabel(label) {
    annotationStore?.setLabel(this.prediction, label);
    this.casePage.refreshAnnotations();
  }

  /** Return the handler for a keyboard event, if any. Arrow keys move a draft box, or resize it with Shift. */
  getKeyHandler({ key, shiftKey }) {
    const direction = DIRECTIONS_BY_KEY[key];
    if (this.draftBox && direction) return () => this.adjustDraft(direction, shiftKey);
    if (this.draftBox && key === "Enter") return () => this.saveBox();
    if (this.draftBox && key === "Escape") return () => this.cancelDraft();
    return annotationStore && {
      a: () => this.acceptPeak(),
      b: () => this.startDraft(),
      s: () => this.toggleSliceLabel(),
      p: () => this.setLabel("present"),
      n: () => this.setLabel("absent"),
      u: () => this.setLabel(null),
      delete: () => this.removeAnnotation(),
      backspace: () => this.removeAnnotation(),
    }[key.toLowerCase()];
  }

  adjustDraft(direction, shouldResize) {
    const step = (ARROW_KEY_STEP * Math.max(...this.view.source.size)) / this.view.viewport.zoom;
    const box = this.draftBox.map((coordinate, index) =>
      (shouldResize && index < 2 ? coordinate : coordinate + step * direction[index % 2]));
    if (box[0] < box[2] && box[1] < box[3]) this.draftBox = box;
    this.casePage.draw();
  }

  /** Called by `CanvasViewport` on pointerdown. If it returns true, the drag goes to `handleDrag` and does not pan. */
  shouldCaptureDrag(event) { return this.canDrawBoxes && (event.shiftKey || Boolean(this.draftBox)); }

  handleDrag(startPoint, endPoint, isFinished) {
    this.draftBox = computeBoundingBox([startPoint, endPoint]);
    const [left, top, right, bottom] = this.draftBox;
    const isClick = Math.max(right - left, bottom - top) * this.view.viewport.scale < 4;
    if (!isFinished) this.casePage.draw();
    else if (isClick) this.startDraft();
    else this.saveBox();
  }

  drawBoxes(context, scale) {
    const { displayState, sourceIndex } = this.casePage;
    const visibleBoxes = displayState.areAnnotationsVisible ? this.boxes.filter((box) => box[4] === sourceIndex) : [];
    for (const box of visibleBoxes) drawBox(context, scale, box, { color: ANNOTATION_COLOR });
    if (this.draftBox) drawBox(context, scale, this.draftBox, { color: ANNOTATION_COLOR, isDashed: true });
  }

  /** Render the toolbar, and keep the keyboard focus at the same button index. */
  renderToolbar() {
    const toolbar = getElement("annotation-editor");
    toolbar.hidden = !annotationStore;
    if (!annotationStore) return;
    const focusedIndex = [...toolbar.querySelectorAll("button")].indexOf(document.activeElement);
    setChildren(toolbar, createElement("b", {}, "Your label"),
      isValueTask ? this.createValueInputs() : this.createLabelButtons(), this.createAnnotationControls());
    toolbar.querySelectorAll("button")[focusedIndex]?.focus();
  }

  createLabelButtons() {
    const currentLabel = annotationStore.getLabel(this.prediction);
    const createButton = (text, key, label) => createShortcutButton(text, key, () => this.setLabel(label), label === currentLabel);
    return createElement("span", { className: "button-group" },
      createButton(isMulticlass ? "This class" : "Present", "P", "present"),
      !isMulticlass && createButton("Absent", "N", "absent"),
      createButton("Unknown", "U", null));
  }

  /** Return a numeric input for each target column of a regression or survival task. */
  createValueInputs() {
    const { header, targetStart } = annotationStore.labelTable;
    return range(data.task === "survival" ? 2 : 1).map((targetIndex) =>
      createElement("label", {}, header[targetStart + targetIndex], createElement("input", {
        type: "number",
        step: "any",
        value: annotationStore.getTargetCell(this.prediction.caseId, targetIndex),
        onchange: ({ target }) => annotationStore.setEntry("labels", this.prediction.caseId, targetIndex, target.value),
      })));
  }

  createAnnotationControls() {
    if (this.draftBox) {
      return [
        "Drag to draw. Arrows move the box; Shift+arrows resize it.",
        createShortcutButton("Save box", "Enter", () => this.saveBox()),
      ];
    }
    const peak = this.view?.source.peaks?.[this.prediction.findingIndex];
    return [
      (this.canDrawBoxes || this.canLabelSlices) && peak &&
        createShortcutButton(this.canDrawBoxes ? "Accept peak" : "Accept peak slices", "A", () => this.acceptPeak()),
      this.canDrawBoxes && createShortcutButton("Draw box", "B", () => this.startDraft()),
      this.canLabelSlices && createShortcutButton("Annotate slice", "S", () => this.toggleSliceLabel()),
      annotationStore.isAnnotated(this.prediction) && createShortcutButton("Remove", "Del", () => this.removeAnnotation()),
    ];
  }
}

function createShortcutButton(text, key, onclick, ariaPressed = null) {
  return createElement("button", { onclick, ariaPressed }, text, " ", createElement("kbd", {}, key));
}

function computeBoundingBox(points) {
  const [xValues, yValues] = [0, 1].map((axis) => points.map((point) => point[axis]));
  return [Math.min(...xValues), Math.min(...yValues), Math.max(...xValues), Math.max(...yValues)];
}

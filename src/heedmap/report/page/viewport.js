// A canvas that displays a source at its true aspect ratio, with pan and zoom, and drawing primitives.
// `scale` is always in CSS pixels per source pixel. A box is [left, top, right, bottom] in source pixels.

const MAX_SCALE = 8;

class CanvasViewport {
  /**
   * @param size [width, height] of the source, in source pixels.
   * @param drawContent Called with (context, scale), to draw in source pixels.
   * @param getCaption Called with the point under the pointer, or null. Returns the caption's text.
   * @param onScroll Called with 1 or -1 per wheel step. If it is set, zooming requires Ctrl.
   * @param mpp Micrometers per source pixel, for the scale bar.
   * @param dragTool An object that may capture a drag: see `AnnotationEditor`.
   */
  constructor(size, { drawContent, getCaption, onScroll, mpp, dragTool }) {
    Object.assign(this, { size, drawContent, getCaption, onScroll, mpp, dragTool });
    const sourceCenter = [size[0] / 2, size[1] / 2];
    this.center = sourceCenter;
    this.zoom = 1;
    this.pointerPosition = null;
    this.wheelDelta = 0;
    this.canvas = createElement("canvas", { className: "viewport" });
    this.caption = createElement("span", { className: "caption" });
    this.element = createElement("div", { className: "frame" }, this.canvas, this.caption);
    this.canvas.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
    this.canvas.onpointerdown = (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.dragStart = dragTool?.shouldCaptureDrag(event) && this.toSourcePoint(event);
    };
    this.canvas.onpointerup = (event) => {
      if (this.dragStart) dragTool.handleDrag(this.dragStart, this.toSourcePoint(event), true);
      this.dragStart = null;
    };
    this.canvas.onpointermove = (event) => this.handlePointerMove(event);
    this.canvas.onpointerleave = () => this.updateCaption(null);
    this.canvas.ondblclick = () => this.setView(sourceCenter, 1);
  }

  /** The scale at which the entire source fits the canvas. */
  get fitScale() {
    return Math.min(this.canvas.clientWidth / this.size[0], this.canvas.clientHeight / this.size[1]);
  }

  get scale() { return this.fitScale * this.zoom; }

  get visibleBox() {
    const { clientWidth: offsetX, clientHeight: offsetY } = this.canvas;
    return [...this.toSourcePoint({ offsetX: 0, offsetY: 0 }), ...this.toSourcePoint({ offsetX, offsetY })];
  }

  toSourcePoint({ offsetX, offsetY }) {
    return [
      this.center[0] + (offsetX - this.canvas.clientWidth / 2) / this.scale,
      this.center[1] + (offsetY - this.canvas.clientHeight / 2) / this.scale,
    ];
  }

  clampZoom(zoom) { return clamp(zoom, 1, Math.max(MAX_SCALE / this.fitScale, 4)); }

  setView(center, zoom) {
    this.zoom = this.clampZoom(zoom);
    this.center = this.size.map((length, axis) => {
      const margin = length / 2 / this.zoom;
      return clamp(center[axis], margin, length - margin);
    });
    this.draw();
  }

  /** Center on `point`, and zoom so that the canvas's shorter side spans `fieldOfView` source pixels. */
  zoomToPoint(point, fieldOfView) {
    const shorterSide = Math.min(this.canvas.clientWidth, this.canvas.clientHeight);
    this.setView(point, shorterSide / fieldOfView / this.fitScale);
  }

  handleWheel(event) {
    event.preventDefault();
    const delta = event.deltaY * (event.deltaMode ? 40 : 1);
    if (this.onScroll && !event.ctrlKey) {
      // One mouse wheel notch is one step. A touchpad's small deltas accumulate to one step.
      this.wheelDelta += delta;
      if (Math.abs(this.wheelDelta) < 40) return;
      this.onScroll(Math.sign(this.wheelDelta));
      this.wheelDelta = 0;
      return;
    }
    const anchor = this.toSourcePoint(event);
    const zoom = this.clampZoom(this.zoom * Math.exp(-delta / 400));
    this.setView(anchor.map((coordinate, axis) => coordinate + ((this.center[axis] - coordinate) * this.zoom) / zoom), zoom);
  }

  handlePointerMove(event) {
    const previousPoint = this.pointerPosition;
    const point = this.toSourcePoint(event);
    if (this.dragStart) return this.dragTool.handleDrag(this.dragStart, point, false);
    if (!event.buttons || !previousPoint) return this.updateCaption(point);
    this.setView(this.center.map((coordinate, axis) => coordinate + previousPoint[axis] - point[axis]), this.zoom);
    this.updateCaption(this.toSourcePoint(event));
  }

  updateCaption(pointerPosition) {
    this.pointerPosition = pointerPosition;
    this.caption.textContent = this.getCaption(pointerPosition);
  }

  draw() {
    const context = prepareContext(this.canvas);
    context.save();
    context.translate(this.canvas.clientWidth / 2, this.canvas.clientHeight / 2);
    context.scale(this.scale, this.scale);
    context.translate(-this.center[0], -this.center[1]);
    context.imageSmoothingQuality = "high";
    this.drawContent(context, this.scale);
    context.restore();
    if (this.mpp) this.drawScaleBar(context);
    this.updateCaption(this.pointerPosition);
  }

  drawScaleBar(context) {
    const maxMicrons = (150 / this.scale) * this.mpp;
    const decade = 10 ** Math.floor(Math.log10(maxMicrons));
    const microns = decade * [5, 2, 1].find((digit) => digit * decade <= maxMicrons);
    const barWidth = (microns / this.mpp) * this.scale;
    const bottom = this.canvas.clientHeight - 8;
    context.fillStyle = "rgb(0 0 0 / 0.65)";
    context.fillRect(8, bottom - 30, barWidth + 16, 30);
    context.fillStyle = "white";
    context.fillRect(16, bottom - 9, barWidth, 3);
    context.fillText(microns < 1000 ? `${microns} µm` : `${microns / 1000} mm`, 16, bottom - 15);
  }
}

/** Stroke a closed polygon with a black border, which is visible on any image and heatmap. */
function drawPolygon(context, scale, points, { isDashed = false, lineWidth = 2, color = "white" } = {}) {
  const path = createPath(points);
  path.closePath();
  context.save();
  for (const [strokeStyle, width] of [["black", lineWidth + 2], [color, lineWidth]]) {
    Object.assign(context, { strokeStyle, lineWidth: width / scale, lineJoin: "round" });
    context.setLineDash(isDashed ? [5 / scale, 5 / scale] : []);
    context.stroke(path);
  }
  context.restore();
}

function drawBox(context, scale, [left, top, right, bottom], style) {
  drawPolygon(context, scale, [[left, top], [right, top], [right, bottom], [left, bottom]], style);
}

function drawCross(context, scale, [x, y]) {
  const radius = 9 / scale;
  drawPolygon(context, scale, [[x - radius, y], [x + radius, y], [x, y], [x, y - radius], [x, y + radius], [x, y]]);
}

function createPath(points) {
  const path = new Path2D();
  for (const [x, y] of points) path.lineTo(x, y);
  return path;
}

function drawImage(context, image, [left, top, right, bottom], alpha = 1) {
  context.globalAlpha = alpha;
  if (image) context.drawImage(image, left, top, right - left, bottom - top);
  context.globalAlpha = 1;
}

// Full-resolution slide tiles, which `heedmap app RESULTS` serves if it can read the slide.

const TILE_SIZE = 512;
const MAX_CACHED_TILES = 300;
const OVERVIEW_SIZE = 2048;
const isServed = Boolean(document.querySelector("meta[name=served]"));

class TileLayer {
  /** `size` is the slide's [width, height] in source pixels. `onLoad` is called when a tile has loaded. */
  constructor(caseId, sourceIndex, size, onLoad) {
    Object.assign(this, { caseId, sourceIndex, size, onLoad, imagesByUrl: new Map(), hasFailed: false });
  }

  /** Draw the loaded tiles of the pyramid level for the current zoom, over cached tiles of the next coarser level. */
  draw(context, viewport) {
    const downsample = 2 ** Math.max(0, Math.floor(Math.log2(1 / (viewport.scale * devicePixelRatio))));
    if (this.hasFailed || downsample * OVERVIEW_SIZE >= Math.max(...this.size)) return;
    const currentSide = downsample * TILE_SIZE;
    for (const side of [2 * currentSide, currentSide]) {
      const [left, top, right, bottom] = viewport.visibleBox.map((coordinate, index) =>
        Math.floor(clamp(coordinate, 0, this.size[index % 2] - 1) / side));
      for (let y = top * side; y <= bottom * side; y += side) {
        for (let x = left * side; x <= right * side; x += side) {
          const image = this.getTile(x, y, side, { shouldRequest: side === currentSide });
          if (image?.naturalWidth) drawImage(context, image, [x, y, x + side, y + side]);
        }
      }
    }
  }

  getTile(x, y, side, { shouldRequest }) {
    const url = `tile?${new URLSearchParams({ case: this.caseId, part: this.sourceIndex, x, y, side })}`;
    if (shouldRequest && !this.imagesByUrl.has(url)) {
      const onerror = () => { this.hasFailed = true; };
      this.imagesByUrl.set(url, createElement("img", { src: url, onload: this.onLoad, onerror }));
      if (this.imagesByUrl.size > MAX_CACHED_TILES) this.imagesByUrl.delete(this.imagesByUrl.keys().next().value);
    }
    return this.imagesByUrl.get(url);
  }
}

// Loads DICOM files with Cornerstone3D, and writes the result as JSON.
//
//   node load.js OUTPUT map MAP SOURCE...   a parametric map over its source volume, as OHIF does
//   node load.js OUTPUT images FILE...      single images, as in a stack viewport

import { readFile, writeFile } from "node:fs/promises";
import { adaptersPMAP } from "@cornerstonejs/adapters";
import { getWebWorkerManager, imageLoader, metaData, utilities } from "@cornerstonejs/core";
import { decodeImageFrame, wadouri } from "@cornerstonejs/dicom-image-loader";
import { utilities as metadataUtilities } from "@cornerstonejs/metadata";
import { expose } from "comlink";

async function readArrayBuffer(path) {
  return new Uint8Array(await readFile(path)).buffer;
}

/** Registers each file's metadata, and returns one image id per frame. */
async function registerFiles(paths) {
  const imageIds = [];
  for (const [index, path] of paths.entries()) {
    const fileId = `dicomfile:${index}`;
    await metadataUtilities.addDicomPart10Instance(fileId, await readArrayBuffer(path));
    const frameCount = Number(metaData.get("instance", fileId).NumberOfFrames ?? 1);
    for (let frameNumber = 1; frameNumber <= frameCount; frameNumber++) {
      imageIds.push(frameCount > 1 ? `${fileId}?frame=${frameNumber}` : fileId);
    }
  }
  return imageIds;
}

function findMaximumIndex(values) {
  return values.reduce((best, value, index) => (value > values[best] ? index : best), 0);
}

/** Returns the map's value range, and the LPS position of the source pixel under its maximum. */
async function loadMap([mapPath, ...sourcePaths]) {
  const sourceIds = await registerFiles(sourcePaths);
  const volume = utilities.generateVolumePropsFromImageIds(sourceIds, "source");
  const { imageIds, dimensions, direction, spacing } = volume;
  const { pixelData } = await adaptersPMAP.Cornerstone3D.ParametricMap.generateToolState(
    imageIds,
    await readArrayBuffer(mapPath),
    metaData,
  );
  const [columnCount, rowCount, sliceCount] = dimensions;
  if (pixelData.length !== columnCount * rowCount * sliceCount) {
    throw new Error(`${mapPath}: expected ${dimensions} voxels, got ${pixelData.length}`);
  }
  const index = findMaximumIndex(pixelData);
  const imageId = imageIds[Math.floor(index / (columnCount * rowCount))];
  const origin = metaData.get("imagePlaneModule", imageId).imagePositionPatient;
  const x = (index % columnCount) * spacing[0];
  const y = (Math.floor(index / columnCount) % rowCount) * spacing[1];
  return {
    minimum: pixelData.reduce((minimum, value) => Math.min(minimum, value)),
    maximum: pixelData[index],
    position: [0, 1, 2].map((axis) => origin[axis] + x * direction[axis] + y * direction[axis + 3]),
  };
}

/** Replaces the browser APIs that the image loader calls. Its decoder runs in this thread. */
function installBrowserStubs() {
  globalThis.window = globalThis;
  globalThis.addEventListener = () => {};
  globalThis.document = { createElement: () => ({ getContext: () => null }) };
  const { port1, port2 } = new MessageChannel();
  const decodeTask = ({ imageFrame, transferSyntax, pixelData, decodeConfig, options }) =>
    decodeImageFrame(imageFrame, transferSyntax, pixelData, decodeConfig, options);
  expose({ decodeTask }, port1);
  getWebWorkerManager().registerWorker("dicomImageLoader", () => port2);
}

/** Returns each image's shape and spacing, and the value and (row, column) of its maximum. */
async function loadImages(paths) {
  installBrowserStubs();
  const summaries = [];
  for (const imageId of await registerFiles(paths)) {
    const image = await imageLoader.loadImage(imageId, { preScale: { enabled: false } });
    const pixelData = image.getPixelData();
    const index = findMaximumIndex(pixelData);
    const pixelIndex = Math.floor(index / image.numberOfComponents);
    summaries.push({
      shape: [image.rows, image.columns, image.numberOfComponents],
      spacing: [image.rowPixelSpacing, image.columnPixelSpacing],
      maximum: pixelData[index] * image.slope + image.intercept,
      pixel: [Math.floor(pixelIndex / image.columns), pixelIndex % image.columns],
    });
  }
  return summaries;
}

const [outputPath, mode, ...paths] = process.argv.slice(2);
wadouri.register();
await writeFile(outputPath, JSON.stringify(await { map: loadMap, images: loadImages }[mode](paths)));
process.exit(); // The message channel would keep the process alive.

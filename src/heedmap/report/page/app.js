// The upload page. Uploads are sent one at a time, and each keeps its own result.

const uploads = [];
let selectedUpload = null;
let uploadQueue = Promise.resolve();

/** Queue [path, file] pairs as one upload, and select it. */
function enqueueUpload(files) {
  if (!files.length) return;
  const roots = [...new Set(files.map(([path]) => path.split("/")[0]))];
  const upload = { name: roots[0] + (roots.length > 1 ? ` and ${formatInteger(roots.length - 1)} more` : ""), state: "waiting" };
  uploads.push(upload);
  selectUpload(upload);
  const byteCount = sum(files.map(([, file]) => file.size));
  if (files.length > MAX_FILES || byteCount > MAX_BYTES) {
    const size = `${formatCount(files.length, "file")} of ${(byteCount / 1e9).toFixed(1)} GB`;
    return updateUpload(upload, { state: "failed", error: `The upload exceeds the limit, with ${size}. Use “heedmap predict”.` });
  }
  uploadQueue = uploadQueue.then(() => sendUpload(upload, files));
}

async function sendUpload(upload, files) {
  updateUpload(upload, { state: "reading" });
  const body = new FormData();
  // The server percent-decodes file names. FormData escapes only quotes and line breaks.
  for (const [path, file] of files) body.append("files", file, path.replace(/[%\\]/g, encodeURIComponent));
  const result = await fetch("upload", { method: "POST", body }).then((response) => response.json()).catch(() => (
    { error: "The upload failed. Check that the app is running and that the files still exist." }));
  updateUpload(upload, { ...result, state: result.error ? "failed" : "done" });
}

function updateUpload(upload, changes) {
  Object.assign(upload, changes);
  if (upload === selectedUpload) selectUpload(upload);
  else renderUploadList();
}

function renderUploadList() {
  getElement("uploads").hidden = false;
  setChildren(getElement("uploads"), uploads.map((upload) =>
    createElement("button", { ariaPressed: upload === selectedUpload, onclick: () => selectUpload(upload) },
      upload.name, upload.state !== "done" && createElement("small", {}, ` ${upload.state}`))));
}

function selectUpload(upload) {
  selectedUpload = upload;
  const { name, state, html, csv, error, unread = [] } = upload;
  getElement("help").hidden = true;
  renderUploadList();
  const createButton = (text, filename, content, mimeType) =>
    createElement("button", { onclick: () => downloadFile(`${name} ${filename}`, content, mimeType) }, text);
  setChildren(getElement("downloads"), html && [createButton("Download the report", "report.html", html, "text/html"),
    createButton("Download the table", "predictions.csv", csv, "text/csv")]);
  setChildren(getElement("messages"),
    (state === "waiting" || state === "reading") &&
      createElement("p", { role: "status" }, state === "waiting" ? `${name} is queued.` : `Reading ${name}…`),
    error && createElement("p", { className: "notice", role: "alert" }, `${name}: ${error}`),
    unread.length && createElement("details", { className: "notice", id: "unread", open: unread.length <= 3 || Boolean(error) },
      createElement("summary", {}, `Not read: ${formatInteger(unread.length)}`),
      createElement("dl", {}, unread.flatMap(([file, reason]) => [createElement("dt", {}, file), createElement("dd", {}, reason)]))));
  const frame = html && createElement("iframe", { title: `Result for ${name}`, srcdoc: html });
  frame?.setAttribute("sandbox", "allow-scripts allow-downloads allow-modals");
  setChildren(getElement("result"), frame);
}

/** Return the [path, file] pairs in a dropped file or directory. A directory is listed in batches. */
async function listFiles(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const reader = entry.createReader();
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const entries = [];
  for (let batch = await readBatch(); batch.length; batch = await readBatch()) entries.push(...batch);
  return (await Promise.all(entries.map(listFiles))).flat();
}

for (const input of [getElement("files"), getElement("directory")]) {
  input.onchange = () => {
    enqueueUpload([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
    input.value = "";
  };
}
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragover");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dragover"));
addEventListener("drop", async (event) => {
  event.preventDefault();
  document.body.classList.remove("dragover");
  const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
  const fileLists = items.map((item) => {
    const entry = item.webkitGetAsEntry();
    const file = item.getAsFile();
    return entry ? listFiles(entry) : [[file.name, file]];
  });
  enqueueUpload((await Promise.all(fileLists)).flat());
});

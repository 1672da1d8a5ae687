// The user's boxes, slice labels and case labels: persisted in localStorage, and exported as CSV for `train`.

const createEmptyEdits = () => ({ boxes: {}, slices: {}, labels: {} });
const toEntryKey = (caseId, index) => JSON.stringify([caseId, index]);

/**
 * An entry's `kind` is "boxes", "slices" or "labels". Its `index` is a finding index, or for
 * "labels" the index of a target column. The user's edits override the report's initial entries.
 */
class AnnotationStore {
  /** `editorData` is the result of `build_editor_data` in annotation_editor.py. */
  constructor({ reportKey, sourceIds, boxes, slices, labelTable }) {
    const toMap = (entries) => new Map(entries.map(([caseId, index, value]) => [toEntryKey(caseId, index), value]));
    this.initialEntries = { boxes: toMap(boxes), slices: toMap(slices), labels: new Map() };
    this.edits = createEmptyEdits();
    this.sourceIdsByCase = new Map(Object.entries(sourceIds));
    this.labelTable = labelTable;
    this.labelRowsByCase = new Map(labelTable.rows.map((row) => [row[0], row]));
    this.storageKey = `heedmap marks ${reportKey}`;
    this.isPersistent = true;
    this.loadEdits();
  }

  /** A sandboxed or private page has no localStorage. Its edits then last only until it closes. */
  loadEdits() {
    try {
      this.edits = JSON.parse(localStorage.getItem(this.storageKey)) ?? this.edits;
    } catch {
      this.isPersistent = false;
    }
  }

  saveEdits() {
    try {
      localStorage.setItem(this.storageKey, JSON.stringify(this.edits));
    } catch {
      this.isPersistent = false;
    }
    this.onchange?.();
  }

  clearEdits() {
    this.edits = createEmptyEdits();
    this.saveEdits();
  }

  getEntry(kind, caseId, index) {
    const key = toEntryKey(caseId, index);
    return this.edits[kind][key] ?? this.initialEntries[kind].get(key);
  }

  setEntry(kind, caseId, index, value) {
    if (this.isPersistent) this.loadEdits(); // Another tab may have edited other cases.
    this.edits[kind][toEntryKey(caseId, index)] = value;
    this.saveEdits();
  }

  /** Return [caseId, index, value] for every entry of `kind`. */
  listEntries(kind) {
    const entries = new Map([...this.initialEntries[kind], ...Object.entries(this.edits[kind])]);
    return [...entries].map(([key, value]) => [...JSON.parse(key), value]);
  }

  get editedCaseCount() {
    const keys = Object.values(this.edits).flatMap(Object.keys);
    return new Set(keys.map((key) => JSON.parse(key)[0])).size;
  }

  /** Return whether the finding has a box or a positive slice. */
  isAnnotated({ caseId, findingIndex }) {
    const hasBox = this.getEntry("boxes", caseId, findingIndex)?.length;
    return Boolean(hasBox || this.getEntry("slices", caseId, findingIndex)?.includes("1"));
  }

  getTargetCell(caseId, targetIndex) {
    const initialCell = this.labelRowsByCase.get(caseId)?.[this.labelTable.targetStart + targetIndex];
    return this.getEntry("labels", caseId, targetIndex) ?? initialCell ?? "";
  }

  /** Return "present", "absent" or null. A multiclass task has one column, which holds the class name. */
  getLabel({ caseId, findingIndex, finding }) {
    const cell = this.getTargetCell(caseId, isMulticlass ? 0 : findingIndex);
    if (cell === "") return null;
    return cell === (isMulticlass ? finding : "1") ? "present" : "absent";
  }

  setLabel(prediction, label) {
    if (isValueTask || label === this.getLabel(prediction)) return;
    const cellsByLabel = isMulticlass ? { present: prediction.finding } : { present: "1", absent: "0" };
    this.setEntry("labels", prediction.caseId, isMulticlass ? 0 : prediction.findingIndex, cellsByLabel[label] ?? "");
  }

  /** Return [filename, rows] for each table that has data rows. */
  buildTables() {
    const tables = {
      "labels.csv": this.buildLabelTable(),
      "boxes.csv": this.buildBoxTable(),
      "slices.csv": this.buildSliceTable(),
    };
    return Object.entries(tables).filter(([, rows]) => rows.length > 1);
  }

  buildBoxTable() {
    const rows = this.listEntries("boxes").flatMap(([caseId, findingIndex, boxes]) => boxes.map((box) => {
      const imageId = this.sourceIdsByCase.get(caseId)?.[box[4]] ?? caseId;
      return [imageId, data.findings[findingIndex], ...box.slice(0, 4)];
    }));
    return [["image", "finding", "xmin", "ymin", "xmax", "ymax"], ...rows];
  }

  buildSliceTable() {
    const labelsByCase = new Map(); // Each value is a sparse array of label strings, by finding index.
    for (const [caseId, findingIndex, labels] of this.listEntries("slices")) {
      if (!/[01]/.test(labels)) continue;
      if (!labelsByCase.has(caseId)) labelsByCase.set(caseId, []);
      labelsByCase.get(caseId)[findingIndex] = labels;
    }
    const rows = [...labelsByCase].flatMap(([caseId, labelsByFinding]) => {
      const sliceCount = labelsByFinding.find(Boolean).length;
      return range(sliceCount).map((position) =>
        [caseId, position, ...ALL_FINDING_INDICES.map((index) => labelsByFinding[index]?.[position] ?? "?")]);
    });
    return [["id", "position", ...data.findings], ...rows];
  }

  /** Outside a manifest an empty cell may be parsed as negative, so unknown labels are written as "?". */
  buildLabelTable() {
    const { header, rows, targetStart, isManifest } = this.labelTable;
    const targetCount = { multiclass: 1, survival: 2 }[data.task] ?? data.findings.length;
    const unknownCell = isManifest || isMulticlass || isValueTask ? "" : "?";
    const editedRows = rows.flatMap((row) => {
      const cells = range(targetCount).map((index) => this.getEntry("labels", row[0], index) ?? row[targetStart + index]);
      if (!isManifest && !cells.some(Boolean)) return [];
      const targetCells = cells.map((cell) => cell || unknownCell);
      return [[...row.slice(0, targetStart), ...targetCells, ...row.slice(targetStart + targetCount)]];
    });
    return [header, ...editedRows];
  }
}

const annotationStore = data.editor_data && new AnnotationStore(data.editor_data);

/** Text that a spreadsheet would evaluate as a formula gets a leading apostrophe, which heedmap strips. */
function formatCsv(rows) {
  const formatCell = (value) => {
    const text = /^[=+@-]/.test(value) && Number.isNaN(Number(value)) ? `'${value}` : `${value}`;
    return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  return rows.map((row) => `${row.map(formatCell).join(",")}\r\n`).join("");
}

/** Render the number of annotated cases, and a download button for each table. */
function renderAnnotationStatus() {
  const createDownloadButton = ([filename]) => {
    const onclick = () => {
      const rows = Object.fromEntries(annotationStore.buildTables())[filename];
      downloadFile(filename, formatCsv(rows), "text/csv");
    };
    return createElement("button", { onclick }, `Download ${filename}`);
  };
  const discardEdits = () => {
    if (confirm("Discard the annotations and labels that you made in this report?")) annotationStore.clearEdits();
  };
  const caseCount = annotationStore.editedCaseCount;
  getElement("annotation-status").hidden = !caseCount;
  setChildren(getElement("annotation-status"),
    createElement("b", {}, `You have annotated ${formatCount(caseCount, "case")}.`),
    !annotationStore.isPersistent && "Browser storage is unavailable: download the annotations before you close the page.",
    caseCount && annotationStore.buildTables().map(createDownloadButton),
    createElement("button", { className: "plain link", onclick: discardEdits }, "Discard annotations"));
}

// The audit's results, with a link to every case that they list.

const AUDIT_CHECKS = ["at_chance", "site_confounding", "shortcuts", "duplicates", "mislabelled"];

/** `onOpen` is called with the prediction of a clicked case. */
function renderAudit(onOpen) {
  const createLink = (caseId, finding) => {
    const row = data.case_ids.indexOf(caseId);
    if (row < 0) return createElement("span", {}, caseId);
    const predictions = getPredictions(row);
    const prediction = predictions.find((candidate) => candidate.finding === finding) ?? predictions[0];
    return createElement("button", { className: "plain link", onclick: () => onOpen(prediction) }, caseId);
  };
  const itemFactoriesByCheck = {
    duplicates: ({ cases: caseIds, labels, conflict: hasConflict }) => createElement("li", {},
      hasConflict && createChip("conflicting labels", "warning"),
      caseIds.map((caseId, index) =>
        createElement("span", {}, createLink(caseId), labels[index] && createElement("small", {}, labels[index])))),
    mislabelled: ({ case: caseId, finding, label, estimate }) => createElement("li", {}, createLink(caseId, finding),
      isValueTask
        ? `labeled ${formatEstimate(label)}, predicted ${formatEstimate(estimate)}`
        : `${finding}: labeled ${LABELS[label]}, predicted probability ${formatProbability(estimate)}`),
  };
  const checks = AUDIT_CHECKS.filter((check) => data.audit_lines[check]);
  getElement("audit").hidden = !checks.length;
  setChildren(getElement("audit-list"), checks.flatMap((check) => data.audit_lines[check].map((line) => {
    const createItem = itemFactoriesByCheck[check];
    if (!createItem) return createElement("li", {}, line);
    const list = createElement("ol");
    const ontoggle = () => setChildren(list, data.audit[check].map(createItem));
    return createElement("li", {}, createElement("details", { ontoggle }, createElement("summary", {}, line), list));
  })));
}

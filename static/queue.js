// The approval queue. A refresh never moves a row: new calls are appended, and a decided call keeps its position until
// the reviewer removes it. On a wide screen, the current row's call is open in a pane beside the list.
const REFRESH_MS = 2000;
const PANE_DELAY_MS = 120; // opening a call can read from its server, so rows that are only passed over are skipped
const getById = (id) => document.getElementById(id);
const queueList = getById("queue");
const getRows = (selector = "") => [...queueList.querySelectorAll(`.queued${selector}`)];
const getSelectedRows = () => getRows(":has(.row-checkbox:checked)");
const getSelectableRows = () => getRows(":has(.row-checkbox:enabled)");
const getDecidedRows = () => getRows(':not([data-state="held"])');
const pane = getById("pane");
const isSplit = () => getComputedStyle(pane).display !== "none";
const getCurrentRow = () => (isSplit() ? getRows("[aria-current]")[0] : document.activeElement.closest(".queued"));
const getPaneControl = (selector) => (isSplit() && !pane.ariaBusy ? pane.querySelector(selector) : null);
const findActionButton = (row, action) => row && !row.ariaBusy && row.querySelector(`[data-action="${action}"]`);
const formatCallCount = (count) => `${count} call${count === 1 ? "" : "s"}`;
const noteDrafts = new Map(); // by call ID
let paneTimer = null;
let decisionGeneration = 0; // incremented when a decision starts or ends, so that an overlapping refresh is discarded

async function fetchRows(url, fields) {
  const token = document.querySelector("[name=csrfmiddlewaretoken]").value;
  const response = await fetch(url, { method: "POST", body: new URLSearchParams(fields), headers: { "X-CSRFToken": token } });
  if (response.redirected || response.status === 403) location.reload(); // the session ended, or there is a flash message
  if (response.redirected || !response.ok) throw new Error(response.statusText);
  const template = Object.assign(document.createElement("template"), { innerHTML: await response.text() });
  return [...template.content.children];
}

function updateRows(newRows) {
  const pairs = newRows.map((row) => [getById(row.id), row]);
  const heights = pairs.map(([oldRow]) => oldRow?.querySelector(".verdict").getBoundingClientRect().height);
  pairs.forEach(([oldRow, row], index) => {
    if (!oldRow) return queueList.append(row);
    if (oldRow.dataset.revision !== row.dataset.revision) {
      oldRow.querySelector(".call-summary").replaceWith(row.querySelector(".call-summary"));
      oldRow.querySelector(".row-checkbox").checked = false;
    }
    const verdict = row.querySelector(".verdict");
    verdict.style.minHeight = `${heights[index]}px`;
    if (row.dataset.state !== "held") verdict.style.height = verdict.style.minHeight;
    if (verdict.querySelector(".row-reason")) Object.assign(verdict, { tabIndex: 0, title: verdict.querySelector(".row-reason").textContent });
    verdict.classList.toggle("decided", row.dataset.state !== "held");
    if (oldRow.querySelector(".verdict").contains(document.activeElement)) oldRow.focus({ preventScroll: true });
    oldRow.querySelector(".verdict").replaceWith(verdict);
    Object.assign(oldRow.dataset, row.dataset);
    const checkbox = oldRow.querySelector(".row-checkbox");
    checkbox.disabled = row.querySelector(".row-checkbox").disabled;
    checkbox.checked &&= !checkbox.disabled;
  });
  if (newRows.length) document.body.dispatchEvent(new Event("counts"));
  updateSelectionControls();
  openFirstCall();
}

// Loads the call of `row` into the pane. A response for a row that is no longer current is discarded.
function openCall(row) {
  if (!isSplit() || row.ariaCurrent) return;
  getCurrentRow()?.removeAttribute("aria-current");
  row.ariaCurrent = "true";
  pane.ariaBusy = "true";
  clearTimeout(paneTimer);
  paneTimer = setTimeout(() => loadPane(row), PANE_DELAY_MS);
}

async function loadPane(row) {
  const response = await fetch(`${row.querySelector("h2 a").href}?pane`, { headers: { "HX-Request": "true" } }).catch(() => null);
  if (response?.headers.has("HX-Redirect")) return location.reload(); // the session ended
  const html = response?.ok ? await response.text().catch(() => "") : "";
  if (!row.ariaCurrent) return;
  const previousNote = pane.querySelector("#decision textarea");
  if (previousNote) noteDrafts.set(getById("call").dataset.id, previousNote.value);
  pane.innerHTML = html || '<p class="notice bad">This call could not be loaded. Select it again to retry.</p>';
  if (!html) row.removeAttribute("aria-current");
  const note = pane.querySelector("#decision textarea");
  if (note) note.value = noteDrafts.get(row.dataset.id) ?? "";
  htmx.process(pane);
  pane.scrollTop = 0;
  pane.ariaBusy = null;
}

function openFirstCall() {
  const [row] = getRows('[data-state="held"]');
  if (row && !getCurrentRow() && !pane.childElementCount) openCall(row);
}

function updateSelectionControls() {
  const count = getSelectedRows().length;
  getById("selection-count").textContent = count ? `${count} selected` : "Select all";
  getById("select-all").checked = count > 0 && count === getSelectableRows().length;
  getById("select-all").indeterminate = count > 0 && count < getSelectableRows().length;
  for (const button of getById("bulk-actions").querySelectorAll("[data-action]")) button.disabled = !count;
  getById("hide-decided").disabled = !getDecidedRows().length;
  getById("empty-state").hidden = getRows().length > 0;
  getById("bulk-actions").hidden = !getRows().length;
}

async function refreshRows() {
  const initialGeneration = decisionGeneration;
  const openRows = getRows(':is([data-state="held"], [data-state="approved"], [data-state="running"])');
  try {
    if (document.hidden) return;
    const newRows = await fetchRows(queueList.dataset.changes, { versions: openRows.map((row) => row.dataset.version).join(" ") });
    if (initialGeneration === decisionGeneration && !getRows("[aria-busy]").length) updateRows(newRows);
  } catch {
    toast("Countersign cannot be reached. What you see may be out of date.");
  } finally {
    setTimeout(refreshRows, REFRESH_MS);
  }
}

// Calls `onConfirm` when the dialog's primary button is pressed. "close" is not used: it can fire after the next keydown.
function openDialog(id, title, onConfirm) {
  const dialog = getById(id);
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    dialog.close();
    if (event.submitter.value) onConfirm();
  };
  dialog.showModal();
}

function handleAction(action, selectedRows) {
  const targets = selectedRows.filter((row) => findActionButton(row, action));
  const skippedCount = action === "approve" ? selectedRows.filter((row) => row?.querySelector(".verdict a")).length : 0;
  if (skippedCount) toast(`${formatCallCount(skippedCount)} can be approved only after being opened.`, "wait");
  if (!targets.length) return;
  const subject = targets.length > 1 ? formatCallCount(targets.length) : `“${targets[0].querySelector("h2 a").textContent}”`;
  const destructive = targets.filter((row) => row.dataset.sideEffects === "destructive");
  if (action === "reject-with-reason") {
    openDialog("reason-dialog", `Reject ${subject}`, async () => {
      if (await submitDecision("reject", targets, { reason: getById("reason").value })) getById("reason").value = "";
    });
  } else if (action === "approve" && (destructive.length || isSplit())) {
    // The rows beside the pane are abridged, so the dialog shows all their arguments.
    const summaries = (isSplit() ? targets : destructive).map((row) => row.querySelector(".call-summary").cloneNode(true));
    for (const summary of summaries) summary.querySelector("h2").removeAttribute("id");
    getById("confirm-calls").replaceChildren(...summaries);
    const warningSubject = targets.length > 1 ? `Of these, ${destructive.length} ${destructive.length > 1 ? "are" : "is"}` : "It is";
    getById("confirm-warning").textContent = `${warningSubject} destructive, and may not be possible to undo.`;
    getById("confirm-warning").hidden = !destructive.length;
    getById("confirm-dialog").querySelector(".primary").classList.toggle("danger", destructive.length > 0);
    openDialog("confirm-dialog", `Approve ${subject}?`, () => submitDecision("approve", targets));
  } else {
    submitDecision(action, targets);
  }
}

// Returns whether every one of `targets` was decided.
async function submitDecision(verdict, targets, fields = {}) {
  for (const row of targets) row.ariaBusy = "true";
  if (isKeyboardInput && !isSplit()) advanceFocus(targets.at(-1));
  decisionGeneration++;
  try {
    const ids = targets.map((row) => ["ids", row.dataset.id]);
    const newRows = await fetchRows(queueList.dataset.decide, [["verdict", verdict], ...Object.entries(fields), ...ids]);
    const errors = newRows.flatMap((row) => row.querySelector(".row-error")?.textContent ?? []);
    if (errors.length) toast(targets.length > 1 ? `${formatCallCount(errors.length)} could not be decided. ${errors[0]}` : errors[0]);
    getById("status-message").textContent = `${verdict === "approve" ? "Approved" : "Rejected"} ${formatCallCount(newRows.length - errors.length)}.`;
    updateRows(newRows);
    const currentRow = getCurrentRow();
    if (isSplit() && targets.includes(currentRow)) {
      if (!errors.length) moveFocus(1);
      if (getCurrentRow() === currentRow) await loadPane(currentRow);
    }
    return !errors.length;
  } catch {
    toast("No answer came, so your decision may not have been recorded. The list shows it if it was.");
    return false;
  } finally {
    for (const row of targets) row.ariaBusy = null;
    decisionGeneration++;
  }
}

function submitPaneDecision(event) {
  if (event.target.id !== "decision" || event.defaultPrevented) return;
  event.preventDefault();
  const row = getById(`call-${getById("call").dataset.id}`);
  const { reason, revision, warnings } = Object.fromEntries(new FormData(event.target));
  if (row && !row.ariaBusy && !pane.ariaBusy) submitDecision(event.submitter.value, [row], { reason, revision, warnings });
}

// Focuses the nearest held row after `from` (direction 1) or before it (-1), or `from` if there is none.
function moveFocus(direction, from = getCurrentRow()) {
  const orderedRows = direction > 0 ? getRows() : getRows().reverse();
  const next = orderedRows.slice(orderedRows.indexOf(from) + 1).find((row) => row.dataset.state === "held" && !row.ariaBusy) ?? from;
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
  if (next) openCall(next);
}

// The reviewer did not choose the row that this focuses, so a shortcut pressed twice must not decide it.
function advanceFocus(from) {
  moveFocus(1, from);
  if (getCurrentRow()) inputGuard.guardWithin(getCurrentRow());
}

function handleShortcut(action, targets) {
  if (!targets.some((row) => inputGuard.isGuarded(findActionButton(row, action)))) handleAction(action, targets);
}

function decideCurrentCall(verdict) {
  if (!isSplit()) return handleShortcut(verdict, [getCurrentRow()]);
  const button = getPaneControl(`#decision [value="${verdict}"]`);
  if (button && !inputGuard.isGuarded(button)) button.click();
}

function setSelected(checked, rows = getSelectableRows()) {
  for (const row of rows) row.querySelector(".row-checkbox").checked = checked;
  updateSelectionControls();
}

const getGroupRows = (group) => getSelectableRows().filter((row) => group.dataset.ids.includes(row.dataset.id));

function removeDecidedRows() {
  for (const row of getDecidedRows()) row.remove();
  for (const group of queueList.querySelectorAll(".queue-group")) group.hidden = getGroupRows(group).length < 2;
  if (!getRows("[aria-current]").length) pane.replaceChildren();
  updateSelectionControls();
  if (!getCurrentRow()) advanceFocus();
}

const openCallPage = () => getCurrentRow()?.querySelector("h2 a").click();
const SHORTCUTS = {
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  a: () => decideCurrentCall("approve"),
  r: () => decideCurrentCall("reject"),
  e: () => handleShortcut("reject-with-reason", [getCurrentRow()]),
  n: () => getPaneControl("#decision textarea")?.focus(),
  c: () => getPaneControl("#edit-link")?.click(),
  A: () => handleShortcut("approve", getSelectedRows()),
  R: () => handleShortcut("reject-with-reason", getSelectedRows()),
  x: () => getCurrentRow()?.querySelector(".row-checkbox").click(),
  "*": () => setSelected(!getSelectedRows().length),
  o: openCallPage,
  h: removeDecidedRows,
  "?": () => getById("shortcuts-dialog").showModal(),
};

// Focus advances only after keyboard input, so that the page never scrolls under a pointer.
let isKeyboardInput = false;
document.addEventListener("pointerdown", () => (isKeyboardInput = false));
document.addEventListener("keydown", (event) => {
  isKeyboardInput = true;
  const isTyping = event.target.matches("select, textarea, input:not([type=checkbox])");
  if (event.key === "Escape" && pane.contains(event.target)) getCurrentRow()?.focus({ preventScroll: true });
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "Enter" && event.target.matches(".queued")) return openCallPage();
  if (!SHORTCUTS[event.key] || !getById("shortcuts-enabled").checked) return;
  event.preventDefault();
  if (!event.repeat || "jk".includes(event.key)) SHORTCUTS[event.key](); // auto-repeat must not decide further calls
});

document.addEventListener("click", ({ target }) => {
  const action = target.closest("[data-action]")?.dataset.action;
  if (action) handleAction(action, target.closest(".queued") ? [target.closest(".queued")] : getSelectedRows());
});
queueList.addEventListener("click", (event) => {
  const { target } = event;
  if ("selectGroup" in target.dataset) return setSelected(true, getGroupRows(target.closest(".queue-group")));
  const opensNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
  if (!isSplit() || !target.closest(".queued") || target.matches(".row-checkbox") || opensNewTab || !event.detail) return;
  event.preventDefault();
  openCall(target.closest(".queued"));
});
queueList.addEventListener("focusin", ({ target }) => target.matches(".queued, h2 a") && openCall(target.closest(".queued")));
pane.addEventListener("submit", submitPaneDecision);
addEventListener("resize", openFirstCall);
queueList.addEventListener("change", updateSelectionControls);
getById("select-all").addEventListener("change", ({ target }) => setSelected(target.checked));
getById("hide-decided").addEventListener("click", removeDecidedRows);
getById("shortcuts-enabled").checked = localStorage.queueKeys !== "off";
getById("shortcuts-enabled").addEventListener("change", ({ target }) => (localStorage.queueKeys = target.checked ? "on" : "off"));
updateSelectionControls();
openFirstCall();
setTimeout(refreshRows, REFRESH_MS);

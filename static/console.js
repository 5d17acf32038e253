// Behaviour that every page shares. Pages declare it with data- attributes; no page has inline script.
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;
const timeZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
document.cookie = `countersign_zone=${encodeURIComponent(timeZone)}; path=/; max-age=31536000; samesite=lax`;

function toast(text, tone = "bad") {
  const notice = Object.assign(document.createElement("p"), { className: `notice ${tone}`, textContent: text });
  document.querySelector(".toasts")?.replaceChildren(notice);
  setTimeout(() => notice.remove(), 8000);
}

function closeMenu() {
  const menu = document.querySelector(".menu[open]");
  if (menu?.contains(document.activeElement)) menu.querySelector("summary").focus();
  menu?.removeAttribute("open");
}

function showWaitingCount() {
  const count = document.getElementById("count-queue")?.textContent;
  document.querySelector(".menu-button .count")?.replaceChildren(count ?? "");
  document.title = (count ? `(${count}) ` : "") + document.title.replace(/^\(\d+\) /, "");
}

document.addEventListener("click", async ({ target }) => {
  if (!target.closest(".menu > summary")) closeMenu();
  if (target.closest("a[download]")) toast("The export has started. Your browser's downloads show its progress.", "busy");
  const button = target.closest("button");
  if (!button) return;
  if ("themeSwitch" in button.dataset) {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
  } else if (button.matches(".menu-button, .filter-toggle")) {
    button.ariaExpanded = button.ariaExpanded === "false";
  } else if (button.dataset.dialogTarget) {
    document.getElementById(button.dataset.dialogTarget).showModal();
  } else if (button.dataset.copyTarget) {
    await navigator.clipboard.writeText(document.getElementById(button.dataset.copyTarget).textContent);
    const label = button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  }
});

document.addEventListener("focusin", ({ target }) => target.closest(".menu") || closeMenu());

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeMenu();
  if (event.key === "/" && !event.target.closest("input, textarea, select, dialog")) {
    event.preventDefault();
    document.querySelector(".menu-button")?.setAttribute("aria-expanded", "true");
    document.getElementById("search")?.focus();
  }
  // On a closed select, an arrow key would change the value and submit the form.
  if (event.key.startsWith("Arrow") && event.target.matches("select[data-auto-submit]") && event.target.showPicker) {
    event.preventDefault();
    event.target.showPicker();
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.dataset.selectAll) {
    for (const checkbox of document.querySelectorAll(target.dataset.selectAll)) checkbox.checked = target.checked;
  }
  if ("autoSubmit" in target.dataset) {
    sessionStorage.autoSubmittedField = target.name;
    target.form.requestSubmit();
  }
});

document.addEventListener("submit", (event) => {
  const confirmation = event.submitter?.dataset.confirm;
  if (confirmation && !confirm(confirmation)) {
    event.preventDefault();
    event.stopPropagation();
    inputGuard.guardWithin(document); // the browser's dialog has just uncovered the page
  }
}, true);

// A `data-busy` form shows its indicator until the next page loads, and cannot be submitted twice.
document.addEventListener("submit", (event) => {
  if (!("busy" in event.target.dataset)) return;
  if (event.target.classList.contains("htmx-request")) event.preventDefault();
  event.target.classList.add("htmx-request");
});
addEventListener("pageshow", () => {
  for (const form of document.querySelectorAll("[data-busy]")) form.classList.remove("htmx-request");
});

// The server handles each rendering of a form once. A page restored by Back is not rendered again, so mark its forms.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.querySelectorAll("form[method=post]")) {
    form.elements.restored_at?.remove();
    form.append(Object.assign(document.createElement("input"), { type: "hidden", name: "restored_at", value: Date.now() }));
  }
});

// A rejected `data-preserve-input` form redirects back to its page. Restore the submitted values there.
const getPreservedForms = () => [...document.querySelectorAll("form[data-preserve-input]")];
const getFormKey = (form) => form.getAttribute("action") + form.dataset.preserveInput;
document.addEventListener("submit", ({ target: form }) => {
  if (!("preserveInput" in form.dataset)) return;
  const submittedValues = [...new FormData(form)].filter(([name]) => name !== "csrfmiddlewaretoken");
  sessionStorage.submittedValues = JSON.stringify([getFormKey(form), submittedValues]);
});

function restoreSubmittedValues() {
  const [key, entries] = JSON.parse(sessionStorage.submittedValues ?? "[]");
  delete sessionStorage.submittedValues;
  const form = document.querySelector("[data-form-error]") && getPreservedForms().find((element) => getFormKey(element) === key);
  const submittedValues = new URLSearchParams(entries);
  for (const field of form?.querySelectorAll("input:not([type=hidden]), select") ?? []) {
    if (field.type === "checkbox") field.checked = submittedValues.has(field.name, field.value);
    else if (submittedValues.has(field.name)) field.value = submittedValues.get(field.name);
  }
}

// After a submission, focus the first invalid field, or the select that submitted the form.
function restoreFocus() {
  document.querySelector(`[aria-invalid="true"], [data-auto-submit][name="${sessionStorage.autoSubmittedField}"]`)?.focus();
  delete sessionStorage.autoSubmittedField;
}

// htmx restores focus only to an element with an id. Locate any other control by its signature, and reopen the
// <details> elements that were open before the swap.
const CONTROL_SELECTOR = "main :is(a, button, input, select, textarea, summary)";
const getSignature = (element) => [element.tagName, element.name, element.getAttribute("href"), element.firstElementChild?.textContent ?? element.textContent].join();
const findBySignature = (signature) => [...document.querySelectorAll(CONTROL_SELECTOR)].filter((element) => getSignature(element) === signature);
function createLocator(control) {
  const signature = getSignature(control);
  const index = findBySignature(signature).indexOf(control);
  return () => findBySignature(signature)[index];
}
let stateBeforeSwap = null;
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  const focused = document.activeElement;
  const openSummaryLocators = [...detail.target.querySelectorAll("details[open] > summary")].map(createLocator);
  stateBeforeSwap = { focused, openSummaryLocators, findFocused: createLocator(focused) };
});
document.addEventListener("htmx:afterSwap", () => {
  const { focused, openSummaryLocators, findFocused } = stateBeforeSwap;
  for (const find of openSummaryLocators) find()?.parentElement.setAttribute("open", "");
  if (!focused.isConnected && document.activeElement === document.body) findFocused()?.focus({ preventScroll: true });
});

document.addEventListener("DOMContentLoaded", () => {
  restoreSubmittedValues();
  restoreFocus();
  showWaitingCount();
  setInterval(() => document.hidden || document.body.dispatchEvent(new Event("counts")), 10000);
});
document.addEventListener("htmx:afterRequest", ({ detail }) => {
  showWaitingCount();
  if (detail.requestConfig.verb !== "get") document.body.dispatchEvent(new Event("counts"));
});
document.addEventListener("htmx:responseError", ({ detail }) => {
  const page = new DOMParser().parseFromString(detail.xhr.responseText, "text/html");
  toast(page.querySelector("main p")?.textContent ?? "The request failed. Reload the page and try again.");
});
document.addEventListener("htmx:sendError", () => toast("Countersign cannot be reached. What you see may be out of date."));

// Keeps what the user has entered attached to the right controls, across htmx responses and the Back button.
(() => {
  const FIELDS = "input:not([type=hidden], [type=file], [type=radio]), select:not([multiple]), textarea";
  const editedFields = new WeakSet();
  const isCheckbox = (field) => field.type === "checkbox";
  const getKey = (field) => JSON.stringify([field.form?.getAttribute("action"), field.name, isCheckbox(field) && field.value]);

  // A form with autocomplete="off" is drawn from the server's state alone.
  const findFields = (container, selector) =>
    [...container.querySelectorAll(selector)].filter((field) => field.name && field.form?.autocomplete !== "off");

  function getEdits(container, selector) {
    const edited = findFields(container, selector).filter((field) =>
      isCheckbox(field) ? field.checked !== field.defaultChecked : editedFields.has(field));
    return edited.map((field) => [getKey(field), isCheckbox(field) ? field.checked : field.value]);
  }

  function applyEdits(edits) {
    const values = new Map(edits);
    for (const field of values.size ? findFields(document, FIELDS) : []) {
      const property = isCheckbox(field) ? "checked" : "value";
      const value = values.get(getKey(field));
      if (value === undefined || value === field[property] || field.disabled) continue;
      field[property] = value;
      editedFields.add(field);
      field.dispatchEvent(new Event("change", { bubbles: true }));
    }
  }

  document.addEventListener("input", ({ target }) => editedFields.add(target));

  // After Back, browsers restore checkboxes by index, which selects other rows if the list has changed. This disables
  // that, and restores them by value.
  const LIST_CHECKBOXES = "input[type=checkbox][value]";
  const getStorageKey = () => `selection:${location.pathname}${location.search}`;
  function disableNativeRestoration() {
    for (const box of document.querySelectorAll(`${LIST_CHECKBOXES}, [data-select-all]`)) box.autocomplete = "off";
  }
  addEventListener("pagehide", () => {
    // A confirmation page has the URL of its form, whose stored selection must survive it.
    if (!document.querySelector(LIST_CHECKBOXES)) return;
    const edits = getEdits(document, LIST_CHECKBOXES);
    if (edits.length) sessionStorage.setItem(getStorageKey(), JSON.stringify(edits));
    else sessionStorage.removeItem(getStorageKey());
  });
  document.addEventListener("change", disableNativeRestoration); // for rows that a script has added
  document.addEventListener("DOMContentLoaded", () => {
    disableNativeRestoration();
    if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
    applyEdits(JSON.parse(sessionStorage.getItem(getStorageKey()) ?? "[]"));
  });

  // Replacing a control between pointerdown and pointerup would lose the click.
  let pressedControl = null;
  const pendingRetries = [];
  addEventListener("pointerdown", ({ target, button }) => {
    pressedControl = button === 0 ? target.closest("label, [type=checkbox], button") : null;
  });
  addEventListener("pointerup", releasePointer);
  addEventListener("pointercancel", releasePointer);
  function releasePointer() {
    pressedControl = null;
    for (const retry of pendingRetries.splice(0)) setTimeout(retry);
  }

  // A response is stale if the values that its request sent have changed since. It is discarded and requested again.
  // Any other response is swapped in, and edits to the fields that it replaces are applied to their replacements.
  const sentValues = new WeakMap();
  const replacedEdits = new WeakMap();
  const serializeValues = ({ elt, verb }) => new URLSearchParams(htmx.values(elt, verb)).toString();
  document.addEventListener("htmx:beforeSend", ({ detail }) => sentValues.set(detail.xhr, serializeValues(detail.requestConfig)));
  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    const { xhr, target, requestConfig } = detail;
    const outOfBandForm = target.closest('form[hx-swap="none"]');
    const region = outOfBandForm ?? target;
    if (!detail.shouldSwap || !region.querySelector(FIELDS)) return;
    const isPressed = region.contains(pressedControl);
    if (isPressed || sentValues.get(xhr) !== serializeValues(requestConfig)) {
      detail.shouldSwap = false;
      // htmx rejects when a newer request aborts this one, and reports network errors by event.
      const retry = () => htmx.ajax(requestConfig.verb, requestConfig.path, { source: requestConfig.elt }).catch(() => {});
      if (isPressed) pendingRetries.push(retry);
      else setTimeout(retry);
    } else if (!outOfBandForm) {
      replacedEdits.set(xhr, getEdits(target, FIELDS));
    }
  });
  document.addEventListener("htmx:afterSwap", ({ detail }) => {
    disableNativeRestoration();
    applyEdits(replacedEdits.get(detail.xhr) ?? []);
  });
})();

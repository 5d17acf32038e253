// The override form of the tool pages.
function updateOverrideForm() {
  const retrySelect = document.querySelector("[name=retry]");
  if (!retrySelect) return;
  const { key_name: keyInput, side_effects: sideEffectsSelect } = retrySelect.form.elements;
  keyInput.required = ["header", "argument"].includes(retrySelect.value);
  keyInput.closest(".field").hidden = !keyInput.required;
  const warning = "A read runs without approval, for every agent that has it. Is it certain that this changes nothing?";
  retrySelect.form.querySelector("button").dataset.confirm = sideEffectsSelect.value === "read" ? warning : "";
  const toolbar = document.getElementById("overrides");
  if (toolbar) toolbar.hidden = !retrySelect.form.querySelector("[name=tools]:checked");
}
addEventListener("pageshow", updateOverrideForm);
addEventListener("change", updateOverrideForm); // on the window, so that it runs after the "select all" handler

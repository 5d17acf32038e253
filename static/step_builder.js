// Builds a standing agent's steps from tool schemas. The form submits the `steps` textarea, which this keeps up to date.
// A value is {entries: [[name, value]]}, {items: [value]} or {json: text}, so that no number is rounded.
(() => {
  const REFERENCE = /(\{\{\s*steps\.)(\d+)((?:\.[^.\s{}[\]]+)*\s*\}\})/gi;
  const MAX_EXPANDED_FIELDS = 6;
  const FORMATS = {
    integer: [/^-?(0|[1-9]\d*)$/, "Enter a whole number, or use an earlier result."],
    number: [/^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i, "Enter a number such as 12.5, or use an earlier result."],
  };
  const [builder, list, source, status, addButton, dialog, dialogStep, dialogPath] =
    ["step-builder", "step-list", "id_steps", "step-status", "add-step", "result-dialog", "result-step", "result-path"]
      .map((id) => document.getElementById(id));
  const tools = new Map();
  const autoDeclaredTools = new Set();
  let steps = [];
  let insertReference = null;

  function createElement(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children.filter(Boolean));
    return element;
  }

  const createButton = (id, text, context, onclick, disabled = false) =>
    createElement("button", { type: "button", className: "small", id, onclick, disabled }, text,
      createElement("span", { className: "visually-hidden" }, ` ${context}`));

  const indentLines = (lines) => `\n  ${lines.join(",\n").replaceAll("\n", "\n  ")}\n`;
  const serializeEntry = ([name, value]) => serializeValue(value) && `${JSON.stringify(name)}: ${serializeValue(value)}`;

  // Returns "" for a value that is not set.
  function serializeValue(value) {
    if (!value.entries && !value.items) return value.json ?? "";
    const lines = (value.entries?.map(serializeEntry) ?? value.items.map(serializeValue)).filter(Boolean);
    const [open, close] = value.entries ? "{}" : "[]";
    return lines.length ? open + indentLines(lines) + close : value.keepEmpty ? open + close : "";
  }

  function markStored(value) {
    value.keepEmpty = true;
    (value.entries?.map(([, child]) => child) ?? value.items ?? []).forEach(markStored);
    return value;
  }

  function writeSource() {
    const lines = steps.map((step) => `{"tool": ${JSON.stringify(step.tool)}, "arguments": ${serializeValue(step.arguments) || "{}"}}`);
    source.value = lines.length ? `[${indentLines(lines)}]` : "";
  }

  async function requestDescription(text) {
    const body = new FormData(source.form);
    body.set("steps", text);
    try {
      const response = await fetch(builder.dataset.url, { method: "POST", body, headers: { "HX-Request": "true" } });
      const description = await response.json();
      for (const [code, tool] of Object.entries(description.tools ?? {})) tools.set(code, tool);
      return description;
    } catch {
      return { error: "The tools' fields could not be loaded. Check your connection, and that you are signed in." };
    }
  }

  // While the textarea cannot be shown as steps, the builder is disabled so that it cannot overwrite the text.
  async function readSource() {
    const text = source.value;
    list.inert = addButton.disabled = true;
    const description = text.trim() ? await requestDescription(text) : { steps: [] };
    if (text !== source.value) return;
    steps = (description.steps ?? []).map((step) => ({ tool: step.tool, arguments: markStored(step.arguments) }));
    list.inert = addButton.disabled = Boolean(description.error);
    if (description.error) source.closest("details").open = true;
    status.textContent = description.error ?? "";
    renderSteps();
  }

  const getToolCheckboxes = () => [...document.querySelectorAll("#picker [name=required_tools]")];

  function fillToolOptions(select, selectedCode) {
    const codes = new Set([...getToolCheckboxes().map((box) => box.value), selectedCode].filter(Boolean));
    select.replaceChildren(new Option("Choose a tool…", ""), ...[...codes].sort().map((code) => new Option(code, code)));
    select.value = selectedCode;
  }

  // Ticks the tools that steps use, and unticks those that were ticked only for a step which no longer uses them.
  function declareTools() {
    for (const box of getToolCheckboxes()) {
      const isUsed = steps.some((step) => step.tool === box.value);
      if (isUsed && !box.checked) autoDeclaredTools.add(box.value);
      if (isUsed || autoDeclaredTools.delete(box.value)) box.checked = isUsed;
    }
  }

  async function selectTool(step, code) {
    step.argumentsByTool = (step.argumentsByTool ?? new Map()).set(step.tool, step.arguments);
    Object.assign(step, { tool: code, arguments: step.argumentsByTool.get(code) ?? { entries: [] } });
    declareTools();
    writeSource();
    if (code && !tools.has(code)) status.textContent = (await requestDescription(JSON.stringify([{ tool: code }]))).error ?? "";
    // The select stays in the page: replacing it would interrupt the browser's type-ahead.
    const index = steps.indexOf(step);
    if (step.tool === code) list.children[index]?.lastChild.replaceWith(renderArguments(step, index));
  }

  const getReferencedSteps = (step) =>
    [...serializeValue(step.arguments).matchAll(REFERENCE)].map((match) => steps[match[2] - 1]).filter(Boolean);

  function renumberReferences(value, newSteps) {
    value.json &&= value.json.replace(REFERENCE, (reference, prefix, number, suffix) =>
      steps[number - 1] ? prefix + (newSteps.indexOf(steps[number - 1]) + 1) + suffix : reference);
    for (const child of value.entries?.map(([, entry]) => entry) ?? value.items ?? []) renumberReferences(child, newSteps);
  }

  // Applies a move or a removal, unless it would take away a result that a step uses.
  function replaceSteps(newSteps, focusId) {
    for (const [index, step] of newSteps.entries()) {
      const lostStep = getReferencedSteps(step).find((other) =>
        steps.indexOf(other) < steps.indexOf(step) && !newSteps.slice(0, index).includes(other));
      if (lostStep) return toast(`Step ${steps.indexOf(step) + 1} uses the result of step ${steps.indexOf(lostStep) + 1}. Change that field first.`);
    }
    for (const step of newSteps) {
      for (const value of new Set([step.arguments, ...step.argumentsByTool?.values() ?? []])) renumberReferences(value, newSteps);
    }
    steps = newSteps;
    declareTools();
    commitChange(focusId);
  }

  function commitChange(focusId) {
    writeSource();
    renderSteps(focusId);
  }

  function setValue(value, replacement) {
    for (const key of Object.keys(value)) delete value[key];
    Object.assign(value, replacement);
  }

  const formatText = (json) => (json.startsWith('"') && isJson(json) ? JSON.parse(json) : json);
  const isReference = (text) => text.trim() !== "" && text.replace(REFERENCE, "").trim() === "";

  function isJson(text) {
    try {
      JSON.parse(text);
      return true;
    } catch {
      return false;
    }
  }

  // Returns [JSON text, error message]. An invalid entry is kept as a string.
  function parseInput(text, type) {
    if (type === "string" ? !text : !text.trim()) return ["", ""];
    if (type === "string" || isReference(text)) return [JSON.stringify(text), ""];
    const [pattern, message] = FORMATS[type] ?? [];
    if (pattern) return pattern.test(text.trim()) ? [text.trim(), ""] : [JSON.stringify(text), message];
    return [isJson(text) ? text.trim() : JSON.stringify(text), ""];
  }

  function createControl(field, value, id) {
    const json = serializeValue(value);
    if (field.options?.length) {
      const options = [...new Set([...field.options, json].filter(Boolean))].map((option) => new Option(formatText(option), option));
      const select = createElement("select", { id }, new Option("Not set", ""), ...options);
      select.value = json;
      select.oninput = () => (setValue(value, { json: select.value }), writeSource());
      return select;
    }
    const control = createElement(field.type in FORMATS ? "input" : "textarea", { id, rows: 1, autocomplete: "off" });
    // In a field of any type, a string that would read as other JSON keeps its quotes.
    control.value = field.type === "json" && isJson(formatText(json)) ? json : formatText(json);
    control.setCustomValidity(parseInput(control.value, field.type)[1]);
    // Enter must not submit the form, which would arm the standing agent.
    control.addEventListener("keydown", (event) => event.key === "Enter" && control.matches("input") && event.preventDefault());
    control.oninput = () => {
      const [enteredJson, error] = parseInput(control.value, field.type);
      control.setCustomValidity(error);
      setValue(value, { json: enteredJson });
      writeSource();
    };
    return control;
  }

  function openResultDialog(stepIndex, onInsert) {
    insertReference = onInsert;
    dialogStep.replaceChildren(...steps.slice(0, stepIndex).map((step, index) => new Option(`Step ${index + 1}: ${step.tool}`, index + 1)));
    dialogStep.value = stepIndex;
    fillResultPaths();
    dialog.showModal();
    document.getElementById("result-path").focus();
  }

  function fillResultPaths() {
    const paths = tools.get(steps[dialogStep.value - 1].tool)?.resultPaths ?? [];
    document.getElementById("result-paths").replaceChildren(...paths.map((path) => new Option(path)));
    dialogPath.value = "";
  }

  function renderProperties(fields, value, id, stepIndex) {
    const entries = (value.entries ??= []);
    const undeclared = entries.filter(([name]) => !fields.some((field) => field.name === name));
    const allFields = [...fields, ...undeclared.map(([name]) => ({ name, type: "json" }))];
    const visible = [];
    const collapsed = [];
    for (const [index, field] of allFields.entries()) {
      if (!entries.some(([name]) => name === field.name)) entries.push([field.name, {}]);
      const child = entries.find(([name]) => name === field.name)[1];
      const isVisible = field.required || serializeValue(child) || allFields.length <= MAX_EXPANDED_FIELDS;
      (isVisible ? visible : collapsed).push(renderField(field, child, `${id}-${index}`, stepIndex));
    }
    const summary = createElement("summary", {}, `Optional fields (${collapsed.length})`);
    const details = createElement("details", { id: `${id}-optional` }, summary, createElement("div", { className: "stack" }, ...collapsed));
    return collapsed.length ? [...visible, details] : visible;
  }

  function renderItems(field, value, id, stepIndex) {
    const items = (value.items ??= []);
    const rows = items.map((item, index) => {
      const name = `${field.name} item ${index + 1}`;
      const removeButton = createButton(`${id}-${index}-remove`, "Remove", name, () => (items.splice(index, 1), commitChange(`${id}-add`)));
      return renderField({ ...field.item, name }, item, `${id}-${index}`, stepIndex, removeButton);
    });
    return [...rows, createButton(`${id}-add`, "Add an item", `to ${field.name}`, () => commitChange(`${id}-${items.push({}) - 1}`))];
  }

  function renderField(field, value, id, stepIndex, extraButton = null) {
    const isGroup = !value.json && ((field.fields && !value.items) || (field.item && !value.entries));
    const control = isGroup ? null : createControl(field, value, id);
    const resultButton = stepIndex > 0 && createButton(`${id}-result`, "Use a result…", `for ${field.name}`, () =>
      openResultDialog(stepIndex, (reference) => {
        const isText = field.type === "string" && control?.setRangeText;
        if (isText) control.setRangeText(reference);
        setValue(value, { json: JSON.stringify(isText ? control.value : reference) });
        commitChange(id);
      }));
    const typeName = { json: "text or JSON", integer: "whole number", number: "number" }[field.type];
    const notes = [field.required && "required", !field.options?.length && typeName].filter(Boolean).join(", ");
    const label = [field.name, notes && createElement("span", { className: "muted small" }, ` (${notes})`)];
    const helpText = [field.description, field.secret && "This is secret, so it takes only an earlier step's result."].filter(Boolean).join(" ");
    const help = helpText && createElement("div", { className: "helptext", id: `${id}-help` }, helpText);
    if (isGroup) {
      const children = field.fields ? renderProperties(field.fields, value, id, stepIndex) : renderItems(field, value, id, stepIndex);
      const buttons = [field.item && children.pop(), resultButton, extraButton].filter(Boolean);
      return createElement("fieldset", { className: "field", id }, createElement("legend", {}, ...label), help,
        createElement("div", { className: "stack step-group" }, ...children, buttons.length && createElement("div", { className: "row" }, ...buttons)));
    }
    if (help) control.setAttribute("aria-describedby", help.id);
    if (field.fields || field.item) control.onchange = () => control.value || renderSteps(id);
    return createElement("div", { className: "field" }, createElement("label", { htmlFor: id }, ...label),
      createElement("div", { className: "step-control" }, control, resultButton, extraButton), help);
  }

  function renderArguments(step, index) {
    const tool = tools.get(step.tool);
    const description = tool?.description ?? (step.tool && "This tool is not available through the selected agent.");
    return createElement("div", { className: "stack step-arguments" },
      description && createElement("div", { className: "helptext" }, description),
      ...renderProperties(tool?.fields ?? [], step.arguments, `step-${index + 1}`, index));
  }

  function renderStep(step, index) {
    const [id, name] = [`step-${index + 1}`, `step ${index + 1}`];
    const select = createElement("select", { id: `${id}-tool`, required: true, onchange: () => selectTool(step, select.value) });
    fillToolOptions(select, step.tool);
    const createMoveButton = (direction, target) => createButton(`${id}-${direction}`, `Move ${direction}`, name,
      () => replaceSteps(steps.toSpliced(index, 1).toSpliced(target, 0, step), `step-${target + 1}-${direction}`), !steps[target]);
    const buttons = createElement("div", { className: "row" }, createMoveButton("up", index - 1), createMoveButton("down", index + 1),
      createButton(`${id}-remove`, "Remove", name, () => replaceSteps(steps.toSpliced(index, 1), addButton.id)));
    return createElement("li", { className: "step-card stack", ariaLabel: `Step ${index + 1}` },
      createElement("div", { className: "row spread" }, createElement("h3", {}, `Step ${index + 1}`), buttons),
      createElement("div", { className: "field" }, createElement("label", { htmlFor: select.id }, "Tool"), select),
      renderArguments(step, index));
  }

  function renderSteps(focusId = list.contains(document.activeElement) && document.activeElement.id) {
    const openIds = [...list.querySelectorAll("details[open]")].map((details) => details.id);
    list.replaceChildren(...steps.map(renderStep));
    for (const id of openIds) document.getElementById(id)?.setAttribute("open", "");
    let target = focusId && document.getElementById(focusId);
    if (target?.disabled || target?.matches?.("fieldset")) target = target.closest("fieldset.field:not(#step-builder), .step-card").querySelector("input, textarea, select");
    if (target) target.focus();
  }

  addButton.onclick = () => commitChange(`step-${steps.push({ tool: "", arguments: { entries: [] } })}-tool`);
  dialogStep.onchange = fillResultPaths;
  dialog.querySelector("form").onsubmit = ({ submitter }) => {
    const path = [dialogStep.value, ...dialogPath.value.split(/[.[\]\s]+/)].filter(Boolean).join(".");
    dialog.close(); // first, because the page behind a modal dialog cannot take the focus
    if (submitter.value === "insert") insertReference(`{{ steps.${path} }}`);
  };
  let readTimer = null;
  source.addEventListener("input", () => {
    list.inert = addButton.disabled = true;
    clearTimeout(readTimer);
    readTimer = setTimeout(readSource, 300);
  });
  list.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
  document.getElementById("picker").addEventListener("htmx:afterSwap", () => {
    for (const [index, step] of steps.entries()) fillToolOptions(document.getElementById(`step-${index + 1}-tool`), step.tool);
  });
  for (const id of ["id_agent", "id_run_as"]) document.getElementById(id).addEventListener("change", () => (tools.clear(), readSource()));
  addEventListener("pageshow", readSource); // by then the browser has restored the textarea after Back
})();

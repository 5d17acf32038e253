// The tool list and the condition rows of the editor for rules and policies. Only the two textareas are submitted:
// these controls write to them, and are rebuilt from them, so what is saved is always the text on screen.
document.addEventListener("DOMContentLoaded", () => {
  const builder = document.getElementById("condition-builder");
  const [toolCodes, condition, toolSearch, toolList, rowList, addButton, customNote] =
    ["id_tool_codes", "id_when", "tool-search", "tool-list", "clause-rows", "add-clause", "custom-condition"].map((id) => document.getElementById(id));
  const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
  const NUMBER = String.raw`-?(?:\d{1,15}(?:\.\d+)?|\.\d+)`;
  const VALUE_PATTERNS = { text: STRING, number: NUMBER, texts: `\\[${STRING}(?:, ${STRING})*\\]`, numbers: `\\[${NUMBER}(?:, ${NUMBER})*\\]` };
  let options = { fields: [], operators: [] };
  let customCondition = ""; // CEL that the rows cannot show. Rows are appended to it.
  let requestCount = 0;

  const createElement = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const splitPatterns = () => toolCodes.value.split(/[\s,]+/).filter(Boolean);
  const findField = (expression) => options.fields.find((field) => field.expression === expression);
  const listOperators = (field) => options.operators.filter((operator) => operator.field_kinds.includes(field.kind));
  const getControls = (row) => row.querySelectorAll("select, input");

  // Returns the CEL literal for the text of a value input, or null if the text is not a `kind`.
  function formatValue(text, kind) {
    const items = kind.endsWith("s") ? text.split(",").map((item) => item.trim()).filter(Boolean) : [text];
    const isNumeric = kind.startsWith("number");
    if (!text || !items.length || (isNumeric && !items.every((item) => new RegExp(`^${NUMBER}$`).test(item.trim())))) return null;
    const literals = items.map((item) => JSON.stringify(isNumeric ? Number(item) : item)).join(", ");
    return kind.endsWith("s") ? `[${literals}]` : literals;
  }

  const formatClause = (field, operator, literal) =>
    operator.template.replace(/\{(field|value)\}/g, (_, name) => (name === "field" ? field.expression : literal));

  // Returns the row that formats to exactly `clause`, or undefined.
  function parseClause(clause) {
    for (const field of options.fields.filter(({ expression }) => clause.includes(expression))) {
      for (const operator of listOperators(field)) {
        const [prefix, suffix = ""] = formatClause(field, operator, "\0").split("\0");
        if (!operator.value_kind && clause === prefix) return { field, operator, text: "" };
        const literal = clause.slice(prefix.length, clause.length - suffix.length);
        if (!operator.value_kind || !new RegExp(`^${VALUE_PATTERNS[operator.value_kind]}$`).test(literal)) continue;
        try {
          const text = [JSON.parse(literal)].flat().join(", ");
          if (!/[\r\n]/.test(text) && formatClause(field, operator, formatValue(text, operator.value_kind)) === clause) return { field, operator, text };
        } catch {
          // CEL has escapes that JSON lacks.
        }
      }
    }
  }

  function readCondition() {
    const source = condition.value.trim();
    const clauses = source.match(new RegExp(`(?:${STRING}|[^"&])+`, "g"))?.map((clause) => clause.trim()) ?? [];
    const rows = clauses.map(parseClause);
    const isSupported = rows.every(Boolean) && clauses.join(" && ") === source;
    customCondition = isSupported ? "" : source;
    customNote.hidden = isSupported;
    const isImpliedGuard = (index) => rows[index + 1]?.field.guard === clauses[index];
    rowList.replaceChildren(...(isSupported ? rows.filter((_, index) => !isImpliedGuard(index)).map(createRow) : []));
  }

  function writeCondition() {
    // The line break ends a trailing comment.
    const clauses = customCondition ? [`(${customCondition}${customCondition.includes("//") ? "\n" : ""})`] : [];
    for (const row of rowList.children) {
      const [fieldSelect, operatorSelect, input] = getControls(row);
      const field = findField(fieldSelect.value);
      const operator = options.operators.find(({ key }) => key === operatorSelect.value);
      const literal = operator.value_kind && formatValue(input.value, operator.value_kind);
      // An incomplete row blocks the form, because saving without it would match more calls than the rows show.
      input.setCustomValidity(literal === null ? `Enter ${operator.value_kind.startsWith("number") ? "a number" : "a value"}, or remove this check.` : "");
      if (literal === null) continue;
      if (field.guard && !operator.template.includes("has(") && !clauses.includes(field.guard)) clauses.push(field.guard);
      clauses.push(formatClause(field, operator, literal));
    }
    condition.value = customCondition && clauses.length === 1 ? customCondition : clauses.join(" && ");
    condition.form.dispatchEvent(new Event("input"));
  }

  function createRow({ field, operator, text }) {
    const fieldSelect = createElement("select", { ariaLabel: "Field" });
    for (const group of new Set(options.fields.map((item) => item.group))) {
      const fields = options.fields.filter((item) => item.group === group);
      fieldSelect.append(createElement("optgroup", { label: group }, ...fields.map((item) => new Option(item.label, item.expression))));
    }
    const operatorSelect = createElement("select", { ariaLabel: "Operator" });
    const input = createElement("input", { ariaLabel: "Value", value: text, autocomplete: "off", spellcheck: false });
    const choices = createElement("datalist", { id: `choices-${crypto.getRandomValues(new Uint32Array(1))}` });
    input.setAttribute("list", choices.id);
    const removeButton = createElement("button", { type: "button", className: "small" }, "Remove");
    removeButton.dataset.guarded = "";
    const row = createElement("li", { className: "clause" }, fieldSelect, operatorSelect, input, choices, removeButton);

    function updateControls(operatorKey) {
      const selectedField = findField(fieldSelect.value);
      const isArgument = selectedField.expression.startsWith("args.");
      const operators = listOperators(selectedField).filter((item) => isArgument || item.key === operatorKey || !item.template.includes("has("));
      const selected = operators.find(({ key }) => key === operatorKey) ?? operators[0];
      operatorSelect.replaceChildren(...operators.map((item) => new Option(item.label, item.key, false, item === selected)));
      choices.replaceChildren(...selectedField.choices.map((choice) => new Option(choice)));
      Object.assign(input, { disabled: !selected.value_kind, placeholder: selected.example });
    }
    fieldSelect.value = field.expression;
    updateControls(operator?.key);
    row.addEventListener("input", ({ target }) => {
      if (target !== input) updateControls(operatorSelect.value);
      writeCondition();
    });
    removeButton.addEventListener("click", () => {
      row.remove();
      writeCondition();
      addButton.focus();
    });
    return row;
  }

  function renderTools() {
    const focusedCode = toolList.contains(document.activeElement) && document.activeElement.value;
    const patterns = splitPatterns();
    toolList.replaceChildren(...options.tools.map((tool) => {
      const isMatchedByGlob = tool.selected && !patterns.includes(tool.code);
      const checkbox = createElement("input", { type: "checkbox", value: tool.code, checked: tool.selected, disabled: isMatchedByGlob });
      const details = [tool.title, tool.side_effects].filter(Boolean).join(" · ");
      return createElement("label", { className: "clip" }, checkbox, " ", createElement("code", {}, tool.code), " ", createElement("span", { className: "muted small" }, details));
    }));
    const note = options.omitted_count ? `Search to see the other ${options.omitted_count}.` : options.tools.length ? "" : "No tool matches.";
    if (note) toolList.append(createElement("p", { className: "muted small" }, note));
    [...toolList.querySelectorAll("input")].find(({ value }) => value === focusedCode)?.focus();
  }

  async function loadOptions() {
    const requestNumber = ++requestCount;
    const url = new URL(builder.dataset.optionsUrl, location);
    url.searchParams.set("tool_codes", toolCodes.value);
    url.searchParams.set("q", toolSearch.value);
    addButton.disabled = true;
    const loaded = await fetch(url).then((response) => response.json()).catch(() => null);
    if (requestNumber !== requestCount) return;
    addButton.disabled = !loaded && !options.fields.length;
    if (!loaded) return toast("The tools and their fields could not be loaded. You can still edit both as text.");
    const hasChanged = (key) => JSON.stringify(loaded[key]) !== JSON.stringify(options[key]);
    const isDisplayed = (tool, index) => {
      const checkbox = toolList.children[index]?.firstChild;
      return checkbox?.value === tool.code && checkbox.checked === tool.selected && checkbox.disabled === (tool.selected && !splitPatterns().includes(tool.code));
    };
    const hasNewFields = hasChanged("fields");
    const hasNewTools = hasChanged("omitted_count") || loaded.tools.length !== options.tools.length || !loaded.tools.every(isDisplayed);
    options = loaded;
    if (hasNewTools) renderTools();
    if (hasNewFields) readCondition();
  }

  let loadTimer;
  function scheduleLoad() {
    requestCount++; // a response in flight describes the previous text
    addButton.disabled = true;
    clearTimeout(loadTimer);
    loadTimer = setTimeout(loadOptions, 150);
  }

  toolList.addEventListener("input", ({ target }) => {
    const others = splitPatterns().filter((pattern) => pattern !== target.value);
    toolCodes.value = [...others, ...(target.checked ? [target.value] : [])].join("\n");
    scheduleLoad();
  });
  toolCodes.addEventListener("input", scheduleLoad);
  toolSearch.addEventListener("input", scheduleLoad);
  toolSearch.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  condition.addEventListener("input", readCondition);
  addButton.addEventListener("click", () => {
    const incompleteInput = rowList.querySelector("input:invalid");
    if (incompleteInput) return incompleteInput.focus();
    rowList.append(createRow({ field: options.fields[0], text: "" }));
    rowList.lastChild.firstChild.focus();
    writeCondition();
  });
  addEventListener("pageshow", loadOptions); // after the browser has restored the textareas
});

// Enter in the tool search field must not submit the form, which would arm the standing agent.
document.getElementById("tool-search").addEventListener("keydown", (event) => {
  if (event.key === "Enter") event.preventDefault();
});

// A draft request carries the main form's fields, so that the server can show them again if drafting fails.
document.getElementById("sentence")?.form.addEventListener("formdata", ({ formData }) => {
  const draftFieldNames = new Set(formData.keys());
  for (const [name, value] of new FormData(document.getElementById("id_name").form)) {
    if (!draftFieldNames.has(name)) formData.append(name, value);
  }
});

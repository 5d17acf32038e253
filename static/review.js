// The review of one call, on its page and in the queue's pane.
document.addEventListener("keydown", (event) => {
  const raw = document.getElementById("raw");
  const isTyping = event.target.closest("select, textarea, input:not([type=checkbox]), dialog");
  if (event.key !== "v" || !raw || isTyping || event.ctrlKey || event.metaKey || event.altKey || localStorage.queueKeys === "off") return;
  raw.open = !raw.open;
  if (raw.open) raw.scrollIntoView({ block: "nearest" });
});

// While the read that shows the change is in progress, the reviewer has not seen what they would approve.
document.addEventListener("click", (event) => {
  if (!event.target.matches('#decision [value="approve"]') || !document.querySelector(".context-required.htmx-request")) return;
  event.preventDefault();
  toast("Nothing was approved: the current content is still being read.", "wait");
});

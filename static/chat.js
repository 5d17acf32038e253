// Enter sends a message, and a thread stays scrolled to the bottom unless the user has scrolled up.
const composer = document.querySelector("[data-submit-on-enter]");
const scrollToBottom = () => scrollTo(0, document.documentElement.scrollHeight);
let wasAtBottom = false;

composer?.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.form.requestSubmit();
});
composer?.form.addEventListener("submit", (event) => {
  if (document.querySelector("[data-run-open]")) {
    event.preventDefault();
    toast("Your message was not sent: the agent has not finished with the last one. Wait for it, or stop it.", "wait");
  } else {
    composer.form.querySelector("button").disabled = true;
  }
});
addEventListener("pageshow", () => composer && (composer.form.querySelector("button").disabled = false));

if (document.querySelector("[role=log]") && !location.search.includes("after=")) scrollToBottom();
document.addEventListener("htmx:beforeSwap", () => {
  wasAtBottom = innerHeight + scrollY > document.documentElement.scrollHeight - 80;
});
document.addEventListener("htmx:afterSwap", ({ target }) => wasAtBottom && target.closest("[role=log]") && scrollToBottom());

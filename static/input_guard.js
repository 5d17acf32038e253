// A control that has just appeared, moved or been uncovered ignores input for GUARD_MS, so that the second half of a
// double click cannot press a control that the user has not seen. It is `aria-disabled` for that time.
const inputGuard = (() => {
  const GUARD_MS = 500;
  const SELECTOR = 'form[method="post"] button, dialog button, [data-action], [data-guarded]';
  const layouts = new WeakMap();
  const guards = new WeakMap();

  // Returns null for a control that is hidden or behind a modal dialog.
  function getLayout(control, dialog) {
    const rect = control.getBoundingClientRect();
    if (!rect.width || (dialog && !dialog.contains(control))) return null;
    return { rect, pageX: rect.x + scrollX, pageY: rect.y + scrollY };
  }

  // Scrolling changes only the viewport position of a control, or only the page position of a sticky one.
  const hasMoved = (before, after) =>
    Math.hypot(after.rect.x - before.rect.x, after.rect.y - before.rect.y) > 1 &&
    Math.hypot(after.pageX - before.pageX, after.pageY - before.pageY) > 1;

  // `previousRect` is where a moved control was: a click inside it was aimed at this control, and is accepted.
  function guardControl(control, previousRect = null) {
    const activeGuard = guards.get(control);
    clearTimeout(activeGuard?.timer);
    control.ariaDisabled = "true";
    guards.set(control, {
      previousRect: activeGuard && previousRect ? activeGuard.previousRect : previousRect,
      blocksKeyboard: activeGuard?.blocksKeyboard || (!previousRect && control === document.activeElement),
      timer: setTimeout(() => {
        guards.delete(control);
        control.ariaDisabled = null;
      }, GUARD_MS),
    });
  }

  function updateLayouts({ guardChanges }) {
    const dialog = document.querySelector("dialog[open]");
    const measured = [...document.querySelectorAll(SELECTOR)].map((control) => [control, getLayout(control, dialog)]);
    for (const [control, layout] of measured) {
      const previous = layouts.get(control);
      layouts.set(control, layout);
      if (guardChanges && layout && (!previous || hasMoved(previous, layout))) guardControl(control, previous?.rect);
    }
  }

  function shouldIgnoreClick(control, { detail: clickCount, clientX, clientY }) {
    const guard = guards.get(control);
    if (!guard) return false;
    // The keyboard reaches an unseen control only if that control took the focus as it appeared.
    if (clickCount === 0) return guard.blocksKeyboard;
    const rect = guard.previousRect;
    return !(rect && rect.left <= clientX && clientX <= rect.right && rect.top <= clientY && clientY <= rect.bottom);
  }

  function cancelEvent(event) {
    event.preventDefault();
    event.stopImmediatePropagation();
  }

  function guardWithin(container) {
    for (const control of container.querySelectorAll(SELECTOR)) guardControl(control);
  }

  new MutationObserver((records) => {
    if (records.some((record) => record.attributeName !== "aria-disabled")) updateLayouts({ guardChanges: true });
  }).observe(document.documentElement, { subtree: true, childList: true, attributes: true });
  for (const type of ["scroll", "resize"]) addEventListener(type, () => updateLayouts({ guardChanges: false }), true);
  addEventListener("pageshow", ({ persisted }) => persisted && guardWithin(document));
  addEventListener("click", (event) => shouldIgnoreClick(event.target.closest(SELECTOR), event) && cancelEvent(event), true);
  addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter" && event.target.closest(`dialog, ${SELECTOR}`)) cancelEvent(event);
  }, true);

  return { guardWithin, isGuarded: (control) => guards.has(control) };
})();

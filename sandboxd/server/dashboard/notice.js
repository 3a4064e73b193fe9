// The one error that is shown. It goes when its cause has.

const notice = document.getElementById("notice");
let isOver = () => false;

/** `error.isOver` says whether its cause has gone. A daemon that answers again always ends its own. */
export function notify(error) {
  notice.hidden = !error;
  const text = error?.message ?? "";
  if (notice.firstChild.textContent !== text) notice.firstChild.textContent = text;
  isOver = error?.isUnreachable ? () => true : error?.isOver ?? (() => false);
}

/** For when the daemon has just answered. */
export function reviewNotice() {
  if (isOver()) notify(null);
}

export const hasNotice = () => !notice.hidden;

notice.lastChild.onclick = () => notify(null);

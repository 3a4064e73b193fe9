// Resolves once the page has loaded and has stopped changing, or has had some seconds for that.
(async () => {
  let changes = 1;
  const watcher = new MutationObserver(() => changes++);
  watcher.observe(document, { childList: true, characterData: true, subtree: true });
  for (let round = 0; round < (document.readyState === "complete" ? 10 : 50); round++) {
    if (!changes && document.readyState === "complete") break;
    changes = 0;
    await new Promise((wake) => setTimeout(wake, 300));
  }
  watcher.disconnect();
})()

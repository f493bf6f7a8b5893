// Copy buttons for commands. A report inside a study derives the study directory from its URL.

function quoteForShell(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

export function setUpCommands() {
  const path = decodeURIComponent(location.pathname);
  const studyDirectory =
    location.protocol === "file:" && path.match(/^(\/[^:]*)\/results\/report\.html$/)?.[1];
  for (const command of document.querySelectorAll(".command")) {
    const [code, button] = command.children;
    const placeholderPattern = /(?<=^glyphscope (?:run -o|export) )STUDY/;
    if (studyDirectory)
      code.textContent = code.textContent.replace(placeholderPattern, () =>
        quoteForShell(studyDirectory),
      );
    button.onclick = async () => {
      getSelection().selectAllChildren(code);
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    };
  }
}

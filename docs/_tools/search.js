// Runs ahead of Material's search worker, and amends the queries it gets and the results it sends.
(() => {
  const [SETUP, QUERY, RESULT] = [0, 2, 3];
  const HAN = /\p{sc=Han}+/gu;
  const plain = (text) =>
    text.replace(/<[^>]*>|\u200b/g, "").replace(/ (?=\p{sc=Han})/gu, "").trim().toLowerCase();
  let words, typed, asked;

  // Into the index's words, longest first. The last may be unfinished.
  function cut(run) {
    if (words.some((word) => word.startsWith(run))) return [run];
    const lengths = words.filter((word) => run.startsWith(word)).map((word) => word.length);
    const length = Math.max(1, ...lengths);
    return [run.slice(0, length), ...(length < run.length ? cut(run.slice(length)) : [])];
  }

  addEventListener("message", ({ data: message }) => {
    if (message.type === SETUP) {
      const text = message.data.docs.map((doc) => `${doc.title} ${doc.text}`).join(" ");
      words = [...new Set(text.match(HAN))];
    } else if (message.type === QUERY) {
      typed = message.data.trim().replace(/\(\)?$/, "");
      asked = plain(typed);
      // Lunr reads a hyphen as an operator, but the index has the words on either side.
      message.data = message.data.replace(/(?<=\p{L})-(?=\p{L})/gu, " ");
      // Material's own cutting breaks up a query's last word, and reports the others as missing.
      // Lunr's escapes between the characters hide a word from it.
      const hidden = (word) => [...word].join("\\");
      message.data = message.data.replace(HAN, (run) => ` ${cut(run).map(hidden).join(" ")} `);
    }
  });

  // 3 for an entry's full name, 2 for its title or tag, 1 for that with other separators, or 0.
  function closeness(item) {
    const anchor = item.location.toLowerCase().split("#")[1];
    if (asked.includes(".") && anchor === asked.replace(/^nk\./, "normkit.")) return 3;
    const name = asked.replace(/^(\w+\.)+(?=\w)/, ""); // nk.layer_norm is layer_norm
    const names = [item.title, ...(item.tags ?? [])].map(plain);
    const spaced = (text) => text.replace(/[-_]/g, " ");
    if (names.includes(asked) || names.includes(name)) return 2;
    return Number(names.map(spaced).includes(spaced(name)));
  }

  // Lunr prefers rare words, and so layer_norm_forward to layer_norm. What the query names goes
  // first, with no word missing, and of several, the one with the shortest address.
  const send = self.postMessage.bind(self);
  self.postMessage = (message) => {
    if (message.type === RESULT) {
      const pages = message.data.items;
      for (const item of pages.flat()) {
        const rank = closeness(item);
        const sameCase = item.location.endsWith(`.${typed.split(".").pop()}`); // moments, Moments
        const score = rank * 1e9 + sameCase * 1e3 - item.location.length;
        if (rank) Object.assign(item, { score, terms: {} });
      }
      for (const items of pages) items.sort((a, b) => b.score - a.score);
      pages.sort((a, b) => b[0].score - a[0].score);
    }
    send(message);
  };
})();

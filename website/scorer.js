// Pages that have the query as a phrase come before those that have only its words, and in each group the
// lessons come first. Then a page ranks by how much it is about the query. search.py writes `PageWords`.
var Scorer = {
  score(result) {
    const [page, title, anchor] = result;
    const stemmer = new Stemmer();
    const query = new URLSearchParams(location.search).get("q") ?? "";
    const stems = splitQuery(query.toLowerCase()).map((word) => stemmer.stemWord(word));
    const words = PageWords[page];
    const count = (text, phrase) => text.match(new RegExp(`(?<!\\S)${phrase}(?!\\S)`, "g"))?.length ?? 0;
    // Uses count for less as they mount up, and for less on a long page.
    const about = (phrase) =>
      4 * (count(words.name, phrase) > 0)
      + 2 * (count(words.title, phrase) > 0)
      + (count(words.headings, phrase) > 0)
      + Math.log1p(count(words.text, phrase) / (0.5 + words.text.length / 20_000));
    const phrase = stems.join(" ");
    const eachWord = stems.reduce((sum, stem) => sum + about(stem), 0) / stems.length;
    const lesson = page.match(/^notebooks\/(\d+)/)?.[1];
    if (lesson) result[1] = `Lesson ${lesson}: ${title}`;
    const teaches = Boolean(lesson) && !["00", "10"].includes(lesson); // These two only list the topics.
    const group = 2 * (count(words.text, phrase) > 0) + teaches;
    return 100 * group + about(phrase) + eachWord - (anchor ? 0.001 : 0);
  },
  // Sphinx needs these to find the pages. The scores that it makes of them are not used.
  objNameMatch: 11, objPartialMatch: 6, objPrio: {0: 15, 1: 5, 2: -5}, objPrioDefault: 0,
  title: 15, partialTitle: 7, term: 5, partialTerm: 2,
};

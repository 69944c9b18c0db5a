const search = document.getElementById("search"), plain = text => text.normalize("NFKC").toLowerCase();
const findings = [...document.querySelectorAll(".finding")].map(element => [element, plain(element.textContent)]);
search.hidden = false;
search.oninput = event => {
  const words = plain(event.target.value).split(/\s+/);
  for (const [element, text] of findings) element.hidden = !words.every(word => text.includes(word));
  search.lastElementChild.value = `${findings.filter(([element]) => !element.hidden).length} of ${findings.length}`;
};

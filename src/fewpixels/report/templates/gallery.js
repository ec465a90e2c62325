// Without this script every example shows.
for (const section of document.querySelectorAll(".examples")) {
  const [select, count, more] = ["select", "output", "button"].map((name) => section.querySelector(name));
  const cards = [...section.querySelectorAll("figure")];
  const show = (most) => {
    const matching = cards.filter((card) => !select.value || card.dataset.class === select.value);
    const shown = new Set(matching.slice(0, most));
    for (const card of cards) card.hidden = !shown.has(card);
    count.textContent = `Showing ${shown.size} of ${matching.length}`;
    more.hidden = shown.size === matching.length;
  };
  select.addEventListener("change", () => show(12));
  more.addEventListener("click", () => show(Infinity));
  section.querySelector(".filter").hidden = false;
  show(12);
}

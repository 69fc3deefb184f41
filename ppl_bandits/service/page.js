// Fetches the page again, and swaps in its live parts. What a reader is typing stays.
const PAUSE_MILLISECONDS = 5000;
const stale = document.getElementById("stale");

function showLocalTime() {
  const time = document.querySelector("time");
  time.textContent = new Date(time.dateTime).toLocaleString();
}

async function refresh() {
  try {
    // fetch refuses an address that has a password in it.
    const response = await fetch(location.origin + location.pathname + location.search);
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const part of page.querySelectorAll(".live")) {
      document.getElementById(part.id).replaceWith(part);
    }
    showLocalTime();
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
}

async function keepRefreshing() {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, PAUSE_MILLISECONDS));
    if (!document.hidden) await refresh();
  }
}

showLocalTime();
keepRefreshing();

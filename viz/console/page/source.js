// Where the data comes from: the console's server, or the recording inside an exported file.

const embedded = document.getElementById("recording");
const recording = embedded && JSON.parse(embedded.textContent);

export const isExport = Boolean(recording);

async function unpack(path) {
  if (!Object.hasOwn(recording, path))
    throw new Error("This was left out of the file, to keep it small. The first tokens have the most.");
  const packed = Uint8Array.from(atob(recording[path]), (character) => character.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function ask(path, body) {
  const headers = { "X-Errors-In-Body": "1", "Content-Type": "application/json" };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, { headers, ...post }).catch(() => {
    throw new Error("The console's server has stopped. Start it again with `cutaway console`.");
  });
  const data = await response.json().catch(() => ({ error: "The server failed. Its terminal says why." }));
  if (data.error) throw new Error(data.error);
  return data;
}

export const source = {
  start: () => (isExport ? unpack("start") : ask("start")),
  open: (setup) => (isExport ? unpack("scene") : ask("runs", setup)),
  reopen: (id) => ask(`runs/${encodeURIComponent(id)}`),
  advance: (id, settings) => ask(`runs/${id}/advance`, settings),
  detail: (id, path) => (isExport ? unpack(path) : ask(`runs/${id}/${path}`)),
  fits: (setup) => (isExport ? unpack("fits") : ask("fits", setup)),
};

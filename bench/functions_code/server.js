// Serves one function on port 8000. Each loads its data once, and returns its handler.
const crypto = require("node:crypto");
const http = require("node:http");

let seed = 1;
const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
const list = (length, make) => Array.from({ length }, (_, index) => make(index));

const functions = {
  json() {
    const text = JSON.stringify(list(5000, (id) => ({ id, price: random(), tags: ["a", `${id}`] })));
    return () => JSON.stringify(JSON.parse(text), null, 1);
  },
  templating() {
    const table = list(200, () => list(50, () => `<${random().toFixed(3)}>`));
    const cell = (text) => `<td>${text.replace(/[<>&]/g, (it) => `&#${it.charCodeAt(0)};`)}</td>`;
    return () => table.map((row) => `<tr>${row.map(cell).join("")}</tr>`).join("");
  },
  pagerank() {
    const count = 5000;
    const links = list(count, () => list(8, () => Math.floor(random() * count)));
    return () => {
      let ranks = new Float64Array(count).fill(1 / count);
      for (let round = 0; round < 10; round++) {
        const following = new Float64Array(count).fill(0.15 / count);
        links.forEach((targets, page) => {
          for (const target of targets) following[target] += (0.85 * ranks[page]) / targets.length;
        });
        ranks = following;
      }
      return `${Math.max(...ranks)}`;
    };
  },
  rotation() {
    const [width, height] = [1600, 1200];
    const pixels = new Uint32Array(width * height).map(() => random() * 2 ** 32);
    const source = (at) => (height - 1 - (at % height)) * width + Math.floor(at / height);
    return () => pixels.map((_, at) => pixels[source(at)]);
  },
  aes() {
    const [key, message] = [32, 4 << 20].map((size) => new Uint8Array(size).map(() => random() * 256));
    return () => crypto.createCipheriv("aes-256-ctr", key, Buffer.alloc(16)).update(message);
  },
};

const handle = functions[process.argv[2]]();
http
  .createServer((_, reply) => reply.end(crypto.createHash("sha256").update(handle()).digest("hex")))
  .listen(8000, "0.0.0.0", () => console.log("listening"));

// The frames of envd's streams, in which a guest's agent sends a command's output.

const MAX_FRAME_BYTES = 1 << 20;

export function frame(message) {
  const body = new TextEncoder().encode(JSON.stringify(message)), head = new DataView(new ArrayBuffer(5));
  head.setUint32(1, body.length);
  return new Blob([head, body]);
}

export async function* messages(reply) {
  const reader = reply.body.getReader();
  for (let buffer = new Uint8Array(), read; !(read = await reader.read()).done; ) {
    buffer = new Uint8Array(await new Blob([buffer, read.value]).arrayBuffer());
    while (buffer.length >= 5) {
      const end = 5 + new DataView(buffer.buffer, buffer.byteOffset).getUint32(1);
      if (end > MAX_FRAME_BYTES) throw new Error("the sandbox sent too long a message");
      if (buffer.length < end) break;
      yield JSON.parse(new TextDecoder().decode(buffer.subarray(5, end)));
      buffer = buffer.subarray(end);
    }
  }
}

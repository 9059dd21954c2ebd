// What `serve` gives in place of on_device.js.
export const where = `The photo is sent to ${location.host}, which does not keep it.`;

export async function classify(file) {
  const response = await fetch("predict", { method: "POST", body: file }).catch(() => {
    throw new Error("The server does not answer.");
  });
  return response.json();
}

// Browser storage, with an in-memory fallback for when it is disabled or full.

export class KeyValueStore {
  constructor(storageName, prefix) {
    Object.assign(this, { storageName, prefix, memory: new Map(), hasFailed: false });
  }

  accessStorage(callback) {
    try {
      callback(window[this.storageName]);
    } catch {
      this.hasFailed = true;
    }
  }

  // Each value has a separate key, so that two tabs do not overwrite each other's values.
  readAll() {
    const values = new Map();
    this.accessStorage((storage) => {
      for (const key of Object.keys(storage).filter((name) => name.startsWith(this.prefix))) {
        values.set(key.slice(this.prefix.length), JSON.parse(storage.getItem(key)));
      }
    });
    return new Map([...new Map([...values, ...this.memory])].filter(([, value]) => value));
  }

  write(key, value) {
    this.memory.set(key, value);
    this.accessStorage((storage) => {
      storage.removeItem(this.prefix + key); // a failed write must not leave the older value
      if (value) storage.setItem(this.prefix + key, JSON.stringify(value));
      this.memory.delete(key);
    });
  }
}

# Checks card numbers with a WebAssembly function. Build luhn.wasm first, as luhn.rs says.
source:
  type: file
  tables:
    - name: payments
      path: payments.jsonl
      columns: id INT, card STRING

function:
  - name: luhn
    arguments: number STRING
    returns: BOOLEAN
    wasm: luhn.wasm

transform:
  - source-table: payments
    projection: id, luhn(card) AS is_valid

sink:
  type: print

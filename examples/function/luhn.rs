//! `luhn(number STRING)` gives a BOOLEAN: whether a card number's check digit is right.
//!
//! docs/reference/functions.md specifies the bytes that it gets and gives. Build it with:
//!
//! ```sh
//! rustc --edition 2024 --crate-type cdylib -O --target wasm32-unknown-unknown luhn.rs
//! ```

use std::slice;

/// Makes room for the arguments. Nothing needs to be freed, since each call has a new instance of the module.
#[unsafe(no_mangle)]
pub extern "C" fn allocate(length: usize) -> *mut u8 {
    vec![0; length].leak().as_mut_ptr()
}

/// Takes a column of STRING, and returns the address of a column of BOOLEAN. NULL gives NULL.
///
/// # Safety
///
/// `input` must point to a column of STRING with this many rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn luhn(rows: usize, mut input: *const u8) -> *const u8 {
    let mut take = |length: usize| {
        // SAFETY: The pipeline has written the whole column, and its own lengths say where it ends.
        unsafe {
            let bytes = slice::from_raw_parts(input, length);
            input = input.add(length);
            bytes
        }
    };
    let validity = take(rows);
    let lengths = take(4 * rows);

    let mut result = validity.to_vec();
    for length in lengths.as_chunks::<4>().0 {
        let number = take(u32::from_le_bytes(*length) as usize);
        result.push(u8::from(has_right_check_digit(number)));
    }
    result.leak().as_ptr()
}

/// Spaces and hyphens may stand between the digits.
fn has_right_check_digit(number: &[u8]) -> bool {
    let mut count = 0;
    let mut sum = 0;
    for &character in number.iter().rev() {
        let digit = match character {
            b' ' | b'-' => continue,
            b'0'..=b'9' => u32::from(character - b'0'),
            _ => return false,
        };
        let weighted = if count % 2 == 0 { digit } else { 2 * digit };
        sum += weighted / 10 + weighted % 10;
        count += 1;
    }
    count > 1 && sum % 10 == 0
}

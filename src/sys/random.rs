//! Random names and passwords.

use std::io;

/// 128 random bits as hexadecimal digits.
pub fn random_hex() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::getrandom(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_be_bytes(bytes)))
}

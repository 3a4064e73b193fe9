//! Authenticated encryption, for the database's columns and the bucket's objects.
//!
//! A ciphertext is the format's number, a random nonce, and the output of AES-256-GCM-SIV.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};

const FORMAT: u8 = 1;

pub type KeyBytes = [u8; 32];

pub struct Cipher(RandomizedNonceKey);

impl std::fmt::Debug for Cipher {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Cipher")
    }
}

impl Cipher {
    pub fn new(key: &KeyBytes) -> Self {
        Self(RandomizedNonceKey::new(&AES_256_GCM_SIV, key).expect("the key has the right length"))
    }

    pub fn encrypt(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce = self.0.seal_in_place_append_tag(Aad::empty(), &mut bytes);
        [&[FORMAT], &nonce.expect("it is not too long").as_ref()[..], &bytes].concat()
    }

    pub fn decrypt(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let (&format, rest) = bytes.split_first().context("the ciphertext is empty")?;
        ensure!(
            format == FORMAT,
            "it is encrypted in format {format}, and this sandboxd reads format {FORMAT}"
        );
        let (nonce, rest) = rest.split_first_chunk::<NONCE_LEN>().context("it is cut short")?;
        let mut bytes = rest.to_vec();
        let opened = self.0.open_in_place(Nonce::from(nonce), Aad::empty(), &mut bytes);
        let length = opened.ok().context("it is damaged, or was encrypted with another key")?.len();
        bytes.truncate(length);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_opens_it_and_no_byte_can_be_changed() {
        let (cipher, text) = (Cipher::new(&[1; 32]), b"a token".to_vec());
        let encrypted = cipher.encrypt(text.clone());
        assert_eq!(cipher.decrypt(&encrypted).unwrap(), text);
        assert_ne!(cipher.encrypt(text), encrypted);
        assert!(Cipher::new(&[2; 32]).decrypt(&encrypted).is_err());
        for at in 0..encrypted.len() {
            let mut damaged = encrypted.clone();
            damaged[at] ^= 1;
            assert!(cipher.decrypt(&damaged).is_err() && cipher.decrypt(&encrypted[..at]).is_err());
        }
    }
}

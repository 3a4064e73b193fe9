//! Finds the host's name in the first bytes of a TLS or HTTP connection.

use rustls::server::Acceptor;

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HEADERS: usize = 100;

#[derive(Debug, PartialEq)]
pub enum Sniffed {
    Name(String),
    NeedMore,
    Nameless,
}

pub fn sniff(bytes: &[u8]) -> Sniffed {
    match bytes.first() {
        None => Sniffed::NeedMore,
        Some(&TLS_HANDSHAKE) => tls(bytes),
        Some(_) => http(bytes),
    }
}

pub fn is_tls(bytes: &[u8]) -> bool {
    bytes.first() == Some(&TLS_HANDSHAKE)
}

fn tls(mut bytes: &[u8]) -> Sniffed {
    let mut acceptor = Acceptor::default();
    while matches!(acceptor.read_tls(&mut bytes), Ok(1..)) {
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => return named(accepted.client_hello().server_name()),
            Err(_) => return Sniffed::Nameless,
        }
    }
    Sniffed::NeedMore
}

fn http(bytes: &[u8]) -> Sniffed {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) => return Sniffed::NeedMore,
        Err(_) => return Sniffed::Nameless,
    }
    let mut hosts =
        request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    // With two Host headers, or a host in the request line, the server might pick a different host
    // than we do.
    match (hosts.next(), hosts.next(), request.path) {
        (Some(host), None, Some(path)) if path.starts_with(['/', '*']) => {
            named(str::from_utf8(host.value).ok().and_then(|host| host.split(':').next()))
        }
        _ => Sniffed::Nameless,
    }
}

fn named(name: Option<&str>) -> Sniffed {
    name.map_or(Sniffed::Nameless, |name| Sniffed::Name(name.to_owned()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sized(width: usize, body: &[u8]) -> Vec<u8> {
        [&body.len().to_be_bytes()[8 - width..], body].concat()
    }

    /// A ClientHello for `name`, in records of at most `record` bytes.
    fn hello(name: &str, record: usize) -> Vec<u8> {
        let server_name = sized(2, &[&[0], &sized(2, name.as_bytes())[..]].concat());
        let extensions =
            [&[0, 0], &sized(2, &server_name)[..], &[0, 13, 0, 4, 0, 2, 8, 4]].concat();
        let body =
            [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], &sized(2, &extensions)].concat();
        let message = [&[1], &sized(3, &body)[..]].concat();
        message
            .chunks(record)
            .flat_map(|part| [&[0x16, 3, 1], &sized(2, part)[..]].concat())
            .collect()
    }

    #[test]
    fn an_ambiguous_request_has_no_name() {
        for request in [
            "GET / HTTP/1.1\r\nHost: a.org\r\nhost: b.org\r\n\r\n",
            "GET http://b.org/ HTTP/1.1\r\nHost: a.org\r\n\r\n",
            "GET / HTTP/1.0\r\n\r\n",
            "SSH-2.0-OpenSSH\r\n",
        ] {
            assert_eq!(sniff(request.as_bytes()), Sniffed::Nameless, "{request}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_name_is_found_once_all_of_the_greeting_is_there(
            name in "[a-z]{1,20}\\.org",
            record in 8..200_usize,
        ) {
            let request = format!("GET /x HTTP/1.1\r\nhOsT: {name}:8080\r\n\r\n").into_bytes();
            for greeting in [hello(&name, record), request] {
                for end in 0..greeting.len() {
                    prop_assert_eq!(sniff(&greeting[..end]), Sniffed::NeedMore);
                }
                prop_assert_eq!(sniff(&greeting), Sniffed::Name(name.clone()));
            }
        }

        /// The server reads the whole greeting, so it must not find a different name there than the
        /// rules did.
        #[test]
        fn fuzz_a_name_was_sent_and_no_later_byte_changes_it(
            damage in sandboxd_fuzz::damage(&["\r\n", "\n", "Host: b.org\r\n", ":", " ", "\x16\x03\x01"]),
            is_tls: bool,
            end: prop::sample::Index,
        ) {
            let request = b"GET /x HTTP/1.1\r\nAccept: */*\r\nHost: example.org:80\r\n\r\nbody";
            let bytes = damage.to(&if is_tls { hello("example.org", 200) } else { request.into() });
            let whole = sniff(&bytes);
            if let Sniffed::Name(name) = &whole {
                let sent = String::from_utf8_lossy(&bytes).to_ascii_lowercase();
                prop_assert!(sent.contains(&name.to_ascii_lowercase()));
            }
            let early = sniff(&bytes[..end.index(bytes.len() + 1)]);
            prop_assert!(early == Sniffed::NeedMore || early == whole, "{early:?}, then {whole:?}");
        }

        #[test]
        fn a_damaged_hello_gives_no_longer_name(at in 0..70_usize, byte: u8) {
            let mut greeting = hello("example.org", 200);
            greeting[at] = byte;
            prop_assert!(!matches!(sniff(&greeting), Sniffed::Name(name) if name.len() > 11));
        }
    }
}

//! Following HTTP/1 requests (RFC 9112) through a tunnel, far enough to find the host of each. Only
//! the two ends of a line are kept, so a head of any size costs the same.

use super::watcher::{Judge, Protocol};
use crate::failure::Failure;

/// Room for a method and the longest authority.
const LINE_START: usize = 512;
const LINE_END: usize = 16;
/// After a longer first word nobody waits to learn the protocol, though it may yet be a method.
const USUAL_METHOD: usize = 32;
const HTTP_2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r";

#[derive(Default)]
pub struct Requests {
    part: Part,
    line: Line,
    framing: Framing,
    /// A request was seen, so what follows has to be one too.
    established: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Part {
    #[default]
    RequestLine,
    Header,
    ChunkSize,
    ChunkEnd,
    Trailer,
    /// It is no HTTP, or not any more.
    Opaque,
}

#[derive(Default)]
struct Framing {
    length: Option<u64>,
    chunked: bool,
    /// The request is of HTTP/1.0, which has no transfer codings.
    old: bool,
    /// The server may switch to another protocol after this request.
    switches: bool,
}

#[derive(Default)]
struct Line {
    start: Vec<u8>,
    /// The last bytes, with each run of blanks as one.
    end: Vec<u8>,
    cut: bool,
    /// Carriage returns, of which only one at the end is in order.
    returns: usize,
    ends_in_return: bool,
}

impl Requests {
    /// See [`super::watcher::Watcher::feed`].
    pub fn feed(&mut self, bytes: &[u8], judge: &mut Judge<'_>) -> Result<u64, Failure> {
        let mut at = 0u64;
        while let Some(&byte) = usize::try_from(at).ok().and_then(|at| bytes.get(at)) {
            at += 1;
            if byte == b'\n' {
                let line = std::mem::take(&mut self.line);
                at = at.saturating_add(self.end_line(&line, judge)?);
            } else if self.part != Part::RequestLine {
                self.line.push(byte);
            } else if !(self.line.start.is_empty() && byte.is_ascii_whitespace()) {
                self.line.push(byte);
                if !self.line.cut && !may_start_request(&self.line.start) {
                    self.no_request()?;
                }
            }
            if self.part == Part::Opaque {
                return Ok(u64::MAX);
            }
        }
        Ok(at)
    }

    pub fn protocol(&self) -> Option<Protocol> {
        match self.part {
            Part::Opaque => Some(Protocol::Other),
            Part::RequestLine if !self.established => {
                let method = words(&self.line.start).next().unwrap_or_default();
                (method.len() > USUAL_METHOD).then_some(Protocol::Other)
            }
            _ => Some(Protocol::Http),
        }
    }

    /// Gives the number of a body's bytes that follow the line.
    fn end_line(&mut self, line: &Line, judge: &mut Judge<'_>) -> Result<u64, Failure> {
        let text = line.start.strip_suffix(b"\r").unwrap_or(&line.start);
        if self.part != Part::RequestLine && line.returns > usize::from(line.ends_in_return) {
            return Err(malformed("a carriage return inside a line"));
        }
        // Some servers read on past a bare line feed here, and so find other chunks.
        if matches!(self.part, Part::ChunkSize | Part::ChunkEnd) && !line.ends_in_return {
            return Err(malformed("a chunk without its carriage return"));
        }
        match (self.part, text) {
            (Part::RequestLine, []) | (Part::Opaque, _) => {}
            (Part::RequestLine, _) => self.request_line(line, judge)?,
            (Part::Header, []) => return self.end_head(),
            (Part::Header, _) => self.header(text, line.cut, judge)?,
            (Part::ChunkSize, _) => {
                let digits = text.split(|&byte| byte == b';').next().unwrap_or(text);
                let size = number(digits.trim_ascii_end(), 16).filter(|_| !line.cut);
                let size = size.ok_or_else(|| malformed("a bad chunk size"))?;
                self.part = if size == 0 {
                    Part::Trailer
                } else {
                    Part::ChunkEnd
                };
                return Ok(size);
            }
            (Part::ChunkEnd, []) => self.part = Part::ChunkSize,
            (Part::ChunkEnd, _) => return Err(malformed("a chunk longer than its size")),
            (Part::Trailer, []) => self.part = Part::RequestLine,
            (Part::Trailer, _) => {}
        }
        Ok(0)
    }

    /// Takes for a request whatever a lenient server would.
    fn request_line(&mut self, line: &Line, judge: &mut Judge<'_>) -> Result<(), Failure> {
        let version = words(&line.end)
            .last()
            .unwrap_or_default()
            .to_ascii_uppercase();
        if !version.starts_with(b"HTTP/") || line.start == HTTP_2_PREFACE {
            return self.no_request();
        }
        (self.part, self.established) = (Part::Header, true);
        let mut words = words(&line.start);
        let (method, target) = (words.next(), words.next().unwrap_or_default());
        let connects = method.is_some_and(|method| method.eq_ignore_ascii_case(b"CONNECT"));
        (self.framing.switches, self.framing.old) = (connects, version == b"HTTP/1.0");
        let rest = match memchr::memmem::find(target, b"://") {
            _ if target.starts_with(b"/") || target == b"*" => return judge(None),
            Some(at) => &target[at + 3..],
            None if connects => target,
            None => return Err(malformed("a target that is neither a path nor a URL")),
        };
        let authority = rest.split(|byte| b"/?#".contains(byte)).next();
        let authority = authority.unwrap_or(rest);
        if line.cut && line.start.ends_with(authority) {
            return Err(malformed("an overlong authority"));
        }
        judge(authority.rsplit(|&byte| byte == b'@').next())
    }

    fn no_request(&mut self) -> Result<(), Failure> {
        if self.established {
            return Err(malformed("something else where a request should start"));
        }
        self.part = Part::Opaque;
        Ok(())
    }

    fn header(&mut self, text: &[u8], cut: bool, judge: &mut Judge<'_>) -> Result<(), Failure> {
        let colon = text.iter().position(|&byte| !is_token(byte));
        let Some(colon @ 1..) = colon.filter(|&at| text[at] == b':') else {
            return Err(malformed("a folded header, or a bad name of one"));
        };
        let value = text[colon + 1..].trim_ascii();
        match &text[..colon].to_ascii_lowercase()[..] {
            b"host" | b"content-length" | b"transfer-encoding" if cut => {
                return Err(malformed("an overlong header"));
            }
            b"host" if !value.is_empty() => judge(Some(value))?,
            b"content-length" => {
                let length = number(value, 10).ok_or_else(|| malformed("a bad length"))?;
                if *self.framing.length.get_or_insert(length) != length {
                    return Err(malformed("two lengths"));
                }
            }
            b"transfer-encoding" => {
                let last = value.rsplit(|&byte| byte == b',').next().unwrap_or(value);
                if !last.trim_ascii().eq_ignore_ascii_case(b"chunked") {
                    return Err(malformed("a transfer coding that does not end in chunked"));
                }
                self.framing.chunked = true;
            }
            b"upgrade" => self.framing.switches = true,
            _ => {}
        }
        Ok(())
    }

    fn end_head(&mut self) -> Result<u64, Failure> {
        let framing = std::mem::take(&mut self.framing);
        self.established = !framing.switches;
        self.part = match (framing.chunked, framing.length) {
            (true, Some(_)) => return Err(malformed("both a length and a transfer coding")),
            (true, None) if framing.old => return Err(malformed("a transfer coding in HTTP/1.0")),
            (true, None) => Part::ChunkSize,
            (false, _) => Part::RequestLine,
        };
        Ok(framing.length.unwrap_or(0))
    }
}

impl Line {
    fn push(&mut self, byte: u8) {
        self.cut = self.start.len() == LINE_START;
        if !self.cut {
            self.start.push(byte);
        }
        self.ends_in_return = byte == b'\r';
        self.returns += usize::from(self.ends_in_return);
        if byte.is_ascii_whitespace() && self.end.last().is_some_and(u8::is_ascii_whitespace) {
            return;
        }
        if self.end.len() == LINE_END {
            self.end.remove(0);
        }
        self.end.push(byte);
    }
}

/// Whether `start` is a method, or begins with one.
fn may_start_request(start: &[u8]) -> bool {
    let after = start.iter().find(|&&byte| !is_token(byte));
    after.is_none_or(u8::is_ascii_whitespace)
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let words = text.split(u8::is_ascii_whitespace);
    words.filter(|word| !word.is_empty())
}

/// RFC 9110, section 5.6.2.
fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let digits = str::from_utf8(digits)
        .ok()
        .filter(|d| !d.starts_with('+'))?;
    u64::from_str_radix(digits, radix).ok()
}

fn malformed(what: &str) -> Failure {
    Failure::bad_request(format_args!(
        "The request cannot be followed: it has {what}"
    ))
}

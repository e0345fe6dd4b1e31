//! One end of a connection: TCP, a Unix socket or TLS, with the bytes that were read from it too early.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsStream;

use super::limits::{GRACE, Slot};

/// Counts the bytes that go to a host and come from it.
#[derive(Default)]
pub struct Meter {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

impl Meter {
    pub fn read(&self) -> (u64, u64) {
        (self.sent.load(Relaxed), self.received.load(Relaxed))
    }
}

pub struct Stream {
    /// What a read gives before it turns to the socket.
    pub early: Bytes,
    pub meter: Option<Arc<Meter>>,
    transport: Transport,
}

enum Transport {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream<Stream>>),
}

struct Charged {
    bytes: Bytes,
    _reader: Option<Slot>,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

impl Stream {
    pub fn tls(stream: impl Into<TlsStream<Self>>) -> Self {
        Self::over(Transport::Tls(Box::new(stream.into())))
    }

    /// The server name that the client of an opened connection asked for.
    pub fn server_name(&self) -> Option<&str> {
        match &self.transport {
            Transport::Tls(stream) => match &**stream {
                TlsStream::Server(stream) => stream.get_ref().1.server_name(),
                TlsStream::Client(_) => None,
            },
            _ => None,
        }
    }

    /// The socket, if it is TCP and no TLS lies on it.
    pub fn tcp(&self) -> Option<&TcpStream> {
        match &self.transport {
            Transport::Tcp(socket) => Some(socket),
            _ => None,
        }
    }

    /// Puts bytes back, to be read again.
    pub fn unread(&mut self, bytes: &[u8]) {
        self.early = [bytes, &self.early].concat().into();
    }

    /// Makes many bytes that were put back keep their reader's place until they are gone. Otherwise
    /// every connection could hold a buffer.
    pub fn charge(&mut self, reader: Option<Slot>) {
        const FREE: usize = 4096;
        if self.early.len() > FREE {
            let bytes = std::mem::take(&mut self.early);
            self.early = Bytes::from_owner(Charged {
                bytes,
                _reader: reader,
            });
        }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        match &self.transport {
            Transport::Tcp(socket) => socket.as_fd(),
            Transport::Unix(socket) => socket.as_fd(),
            Transport::Tls(stream) => stream.get_ref().0.socket(),
        }
    }

    pub fn abort(&self) {
        abort(self.socket());
    }

    /// Closes with `last` as the last words. Unread input would turn the close into a reset that
    /// could overtake them (RFC 9112, section 9.6), so it is read off first.
    pub async fn close(mut self, last: &[u8]) {
        let closing = async {
            self.write_all(last).await?;
            self.shutdown().await?;
            let mut scrap = [0; 2048];
            while self.read(&mut scrap).await? > 0 {}
            io::Result::Ok(())
        };
        let _ = tokio::time::timeout(GRACE, Box::pin(closing)).await;
    }

    fn over(transport: Transport) -> Self {
        Self {
            early: Bytes::new(),
            meter: None,
            transport,
        }
    }

    fn duplex(&mut self) -> Pin<&mut dyn Duplex> {
        match &mut self.transport {
            Transport::Tcp(socket) => Pin::new(socket),
            Transport::Unix(socket) => Pin::new(socket),
            Transport::Tls(stream) => Pin::new(&mut **stream),
        }
    }

    fn count_sent(&self, length: usize) -> Poll<io::Result<usize>> {
        if let Some(meter) = &self.meter {
            meter.sent.fetch_add(length as u64, Relaxed);
        }
        Poll::Ready(Ok(length))
    }
}

/// Makes the close a reset, so that the peer does not take a broken transfer for a whole one.
pub fn abort(socket: impl AsFd) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(std::time::Duration::ZERO));
}

impl From<TcpStream> for Stream {
    fn from(socket: TcpStream) -> Self {
        Self::over(Transport::Tcp(socket))
    }
}

impl From<UnixStream> for Stream {
    fn from(socket: UnixStream) -> Self {
        Self::over(Transport::Unix(socket))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.early.is_empty() {
            let length = self.early.len().min(buffer.remaining());
            buffer.put_slice(&self.early.split_to(length));
            return Poll::Ready(Ok(()));
        }
        let before = buffer.filled().len();
        ready!(self.duplex().poll_read(context, buffer))?;
        if let Some(meter) = &self.meter {
            let length = buffer.filled().len() - before;
            meter.received.fetch_add(length as u64, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(self.duplex().poll_write(context, bytes))?;
        self.count_sent(length)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(self.duplex().poll_write_vectored(context, slices))?;
        self.count_sent(length)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.duplex().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.duplex().poll_shutdown(context)
    }
}

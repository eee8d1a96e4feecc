//! Speaks HTTP over a connected UNIX socket.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::UnixStream,
};

/// The handle that requests are sent through. Dropping it closes the connection after the last reply.
pub(crate) type Connection = http1::SendRequest<Full<Bytes>>;

pub(crate) async fn open(stream: UnixStream) -> hyper::Result<Connection> {
    let stream = WriteFirst { stream, has_written: false, reader: None };
    let (connection, task) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(task);
    Ok(connection)
}

/// A socket that lets hyper read a refusal that the server sent without waiting for the request.
///
/// A server does that when a user has too many connections, and may then close the socket. hyper
/// drops a reply that comes before its request, and stops at a failed write. So this type holds
/// reads back until the first write, and ignores a write that fails because the peer has closed.
struct WriteFirst {
    stream: UnixStream,
    has_written: bool,
    /// The task that tried to read before the first write.
    reader: Option<Waker>,
}

impl AsyncRead for WriteFirst {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if !self.has_written {
            self.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteFirst {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, bytes));
        self.has_written = true;
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
        match written {
            // The next read gives the refusal, or else reports that the connection has closed.
            Err(error) if is_closed(&error) => Poll::Ready(Ok(bytes.len())),
            other => Poll::Ready(other),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

fn is_closed(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

//! The listening socket, and the limits on each connection.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::ErrorKind,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use axum::{Router, http::StatusCode};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::io::Errno;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    task::JoinSet,
};
use tokio_io_timeout::TimeoutWriter;

use super::{Error, Peer};
use crate::{
    evidence::socket,
    monitor::Monitor,
    sys::{dir::Dir, identity::is_root, priority},
    text::json_line,
};

/// For a request to arrive, and for a reader to make room for the next write.
pub const PATIENCE: Duration = Duration::from_secs(10);
const HEAD_LIMIT: usize = 32 << 10;
/// For all users but root together, so that descriptors are left for probes.
const CONNECTION_LIMIT: usize = 4096;
/// How long a refused client gets to send its request, so that it goes on to read the refusal.
const REFUSAL_LINGER: Duration = Duration::from_millis(250);
const LINGER_LIMIT: usize = 64;

/// Bound, and not yet answering.
pub struct ApiSocket {
    listener: std::os::unix::net::UnixListener,
    path: PathBuf,
    _lock: File,
}

impl ApiSocket {
    pub fn bind(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        Self::bind_absolute(path.clone())
            .with_context(|| format!("cannot listen on {}", path.display()))
    }

    fn bind_absolute(path: PathBuf) -> Result<Self> {
        let (dir_mode, mode) = if is_root() { (0o755, 0o666) } else { (0o700, 0o600) };
        if let Some(dir) = path.parent().filter(|dir| !dir.exists()) {
            DirBuilder::new().recursive(true).mode(dir_mode).create(dir)?;
            fs::set_permissions(dir, Permissions::from_mode(dir_mode))?;
        }
        let mut options = File::options();
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(path.with_added_extension("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another monitor is using it"),
            locked => locked?,
        }
        match Dir::containing(&path).and_then(|(dir, name)| socket::probe(&dir, name, None)) {
            Ok(file) => {
                ensure!(!file.bound, "another program is listening on it");
                fs::remove_file(&path)?;
            }
            Err(Errno::NOENT) => {}
            Err(Errno::NOTSOCK) => bail!("a file that is not a socket is in the way"),
            Err(error) => return Err(error.into()),
        }
        // By the mask and not by chmod, which would follow a link that was swapped in.
        let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(!mode & 0o777));
        let listener = std::os::unix::net::UnixListener::bind(&path);
        rustix::process::umask(mask);
        let listener = listener?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, path, _lock: lock })
    }

    /// Serves until `stop` closes, and then lets the open replies finish.
    pub async fn serve(self, monitor: Arc<Monitor>, mut stop: watch::Receiver<()>) -> Result<()> {
        let listener = UnixListener::from_std(self.listener.try_clone()?)?;
        let router = super::router(monitor.clone());
        let (mut connections, mut refusals) = (JoinSet::new(), JoinSet::new());
        let mut open: HashMap<u32, usize> = HashMap::new();
        loop {
            let accepted = tokio::select! {
                biased;
                _ = stop.changed() => break,
                Some(closed) = connections.join_next() => {
                    open.entry(closed?).and_modify(|count| *count -= 1);
                    continue;
                }
                Some(_) = refusals.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            priority::charge();
            let (credentials, stream) =
                match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        log::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(REFUSAL_LINGER).await;
                        continue;
                    }
                };
            let peer = Peer {
                uid: credentials.uid(),
                pid: credentials.pid().map(|pid| pid as u32).filter(|pid| *pid != 0),
            };
            let (count, limit) =
                (open.entry(peer.uid).or_default(), monitor.settings().limits.connections_per_user);
            if *count < limit && (peer.uid == 0 || connections.len() < CONNECTION_LIMIT) {
                *count += 1;
                connections.spawn(converse(stream, peer, router.clone(), stop.clone()));
            } else if refuse(&stream, limit) && refusals.len() < LINGER_LIMIT {
                refusals.spawn(
                    async move { tokio::time::timeout(REFUSAL_LINGER, drain(stream)).await },
                );
            }
        }
        let _ = tokio::time::timeout(Duration::from_secs(1), connections.join_all()).await;
        Ok(())
    }
}

impl Drop for ApiSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn converse(
    stream: UnixStream,
    peer: Peer,
    router: Router,
    mut stop: watch::Receiver<()>,
) -> u32 {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(PATIENCE));
    let router = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(|mut request| {
        request.extensions_mut().insert(peer);
        hyper::service::Service::call(&router, request)
    });
    let mut connection = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_buf_size(HEAD_LIMIT)
            .serve_connection(TokioIo::new(Box::pin(stream)), service)
    );
    let mut stopping = false;
    loop {
        let step = std::future::poll_fn(|context| {
            priority::charge();
            connection.as_mut().poll(context)
        });
        tokio::select! {
            // An error here is the client's: it hung up, dawdled or spoke no HTTP.
            _ = step => return peer.uid,
            _ = stop.changed(), if !stopping => {
                stopping = true;
                connection.as_mut().graceful_shutdown();
            }
        }
    }
}

fn refuse(stream: &UnixStream, limit: usize) -> bool {
    let status = StatusCode::TOO_MANY_REQUESTS;
    let message =
        format!("a user may have {limit} connections open, and all users {CONNECTION_LIMIT}");
    let body = json_line(&Error::new(status, "too-many-connections", message));
    let head = format!("HTTP/1.1 {status}\r\ncontent-type: application/json\r\nconnection: close");
    let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    rustix::net::send(stream, reply.as_bytes(), rustix::net::SendFlags::NOSIGNAL).is_ok()
}

async fn drain(stream: UnixStream) {
    while stream.readable().await.is_ok() {
        priority::charge();
        match stream.try_read(&mut [0; 4096]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
            Ok(_) => tokio::task::yield_now().await,
        }
    }
}

//! Reads the certificates and the password for etcd, and reads them again when their files change.
//!
//! New ones are used only once etcd has accepted them. A file that is half written, or that was changed
//! ahead of etcd, therefore never costs a connection that works.

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions};
use presenced_fleet_core::etcd::Failure;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::failure::{REISSUE_AS_V3, classify, is_version_1, root_cause};
use crate::args::Args;

const READ_INTERVAL: Duration = Duration::from_secs(1);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct CredentialFiles {
    authority: Option<PathBuf>,
    /// The certificate and its key.
    identity: Option<(PathBuf, PathBuf)>,
    /// The user's name, and the file that has the password.
    login: Option<(String, PathBuf)>,
    /// A key that this host must be allowed to read.
    trial_key: String,
}

/// What those files held at one time.
#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    authority: Option<String>,
    identity: Option<(String, String)>,
    login: Option<(String, String)>,
}

impl CredentialFiles {
    pub fn of(args: &Args) -> Self {
        Self {
            authority: args.cacert.clone(),
            identity: args.cert.clone().zip(args.key.clone()),
            login: args.user.clone().zip(args.password_file.clone()),
            trial_key: format!("{}/format", args.prefix.trim_end_matches('/')),
        }
    }

    pub fn read(&self) -> Result<Credentials> {
        let mut credentials = Credentials::default();
        if let Some(path) = &self.authority {
            credentials.authority = Some(read_text(path)?);
        }
        if let Some((certificate, key)) = &self.identity {
            credentials.identity = Some((read_text(certificate)?, read_text(key)?));
        }
        if let Some((user, path)) = &self.login {
            let password = read_text(path)?.trim_end_matches(['\r', '\n']).to_owned();
            ensure!(!password.is_empty(), "{} has no password", path.display());
            credentials.login = Some((user.clone(), password));
        }
        Ok(credentials)
    }

    /// Checks the URLs and the certificates, without contacting etcd.
    pub async fn check(&self, credentials: &Credentials, members: &[String]) -> Result<()> {
        for url in members {
            ensure!(self.authority.is_some() || !url.starts_with("https:"), "{url} needs --cacert");
            let Err(error) = Client::connect([url], Some(credentials.tls_options())).await else {
                continue;
            };
            if let Some((certificate, _)) = &self.identity
                && is_version_1(&error)
            {
                bail!("{} {REISSUE_AS_V3}", certificate.display());
            }
            bail!("cannot use etcd at `{url}`: {}", root_cause(&error));
        }
        Ok(())
    }

    /// Keeps `current` up to date with the files.
    pub async fn follow(
        &self,
        current: &watch::Sender<Credentials>,
        members: &[String],
    ) -> Infallible {
        if self.authority.is_none() && self.login.is_none() {
            return std::future::pending().await;
        }
        let mut logged = Vec::new();
        let mut round = 0;
        loop {
            sleep(READ_INTERVAL).await;
            // Each round tries another member, as some may be down.
            round = (round + 1) % members.len();
            match self.update(current, &members[round]).await {
                Ok(()) => logged.clear(),
                Err(error) => {
                    let text = format!("the credentials from before stay in use: {error:#}");
                    if !logged.contains(&text) {
                        log::warn!("{text}");
                        logged.truncate(members.len());
                        logged.push(text);
                    }
                }
            }
        }
    }

    async fn update(&self, current: &watch::Sender<Credentials>, url: &String) -> Result<()> {
        let files = self.clone();
        let found = spawn_blocking(move || files.read()).await??;
        if found == *current.borrow() {
            return Ok(());
        }
        self.check(&found, std::slice::from_ref(url)).await?;
        let trial = async {
            let mut client = found.connect(url).await?;
            let read = client.get(&*self.trial_key, Some(GetOptions::new().with_keys_only())).await;
            read.map(drop).map_err(|error| classify(error, found.has_login()))
        };
        let result = match timeout(TRIAL_TIMEOUT, trial).await {
            Ok(result) => result.map_err(anyhow::Error::from),
            Err(_) => Err(anyhow!("no answer within {TRIAL_TIMEOUT:?}")),
        };
        result.with_context(|| format!("the new ones do not work at {url}"))?;
        log::info!("the credentials have changed, and etcd accepts the new ones");
        current.send_replace(found);
        Ok(())
    }
}

fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    // Some editors start a file with a byte order mark.
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl Credentials {
    pub fn has_login(&self) -> bool {
        self.login.is_some()
    }

    /// Returns the options for a connection that does not log in.
    fn tls_options(&self) -> ConnectOptions {
        // This makes a member that has no leader refuse at once, and end its streams.
        let options = ConnectOptions::new().with_require_leader(true);
        let Some(authority) = &self.authority else { return options };
        let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(authority));
        if let Some((certificate, key)) = &self.identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        options.with_tls(tls)
    }

    /// Makes a client of one member, and logs in if there is a password.
    pub async fn connect(&self, url: &str) -> Result<Client, Failure> {
        if let Some((user, password)) = &self.login {
            let options =
                self.tls_options().with_user(user, password).with_auto_token_refresh(true);
            match Client::connect([url], Some(options)).await {
                // Hosts can be given their passwords before etcd starts to ask for them.
                Err(error) if root_cause(&error).contains("authentication is not enabled") => {}
                connected => return connected.map_err(|error| classify(error, true)),
            }
        }
        Client::connect([url], Some(self.tls_options()))
            .await
            .map_err(|error| classify(error, false))
    }
}

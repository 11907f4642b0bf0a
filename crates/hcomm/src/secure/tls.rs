//! TLS 1.3's handshake, a flight at a time, for the secrets that it exports.
//!
//! The listener's key is a throw-away one, which the dialler takes unseen. So this alone shows
//! nothing of who is at the other end: the proofs of the job's secret over [`Exported::binding`] do.

use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::{cipher_suite, kx_group, sign};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, ServerConfig,
    ServerConnection, SignatureScheme,
};

use super::record::{Cipher, Ciphers};
use super::secret::Secret;
use crate::sys::fork::PerProcess;

static DIALLER: PerProcess<Result<Arc<ClientConfig>, Error>> = PerProcess::new(dialler_config);
static LISTENER: PerProcess<Result<Arc<ServerConfig>, Error>> = PerProcess::new(listener_config);

/// One end of a handshake.
pub(super) struct Tls(Box<Connection>);

/// What a finished handshake leaves.
pub(super) struct Exported {
    /// The same at both ends only if nobody is in between.
    pub binding: Secret,
    pub ciphers: Box<Ciphers>,
}

impl Tls {
    pub fn dialling() -> Result<Self, Error> {
        let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
        Ok(Self(Box::new(ClientConnection::new(DIALLER.clone()?, name)?.into())))
    }

    pub fn accepting() -> Result<Self, Error> {
        Ok(Self(Box::new(ServerConnection::new(LISTENER.clone()?)?.into())))
    }

    /// Takes the other end's flight, and gives this end's next. `None` if it is not acceptable.
    pub fn answer(&mut self, mut flight: &[u8]) -> Option<Vec<u8>> {
        while !flight.is_empty() {
            self.0.read_tls(&mut flight).ok().filter(|&count| count > 0)?;
            self.0.process_new_packets().ok()?;
        }
        let mut answer = Vec::new();
        while self.0.wants_write() {
            self.0.write_tls(&mut answer).ok()?;
        }
        Some(answer)
    }

    /// `None` unless the handshake is complete.
    pub fn export(self) -> Option<Exported> {
        let mut secrets = [Secret::default(); 3];
        self.0
            .export_keying_material(secrets.as_flattened_mut(), b"EXPORTER-hccl-rs", None)
            .ok()?;
        let [binding, diallers, listeners] = secrets;
        let [sending, receiving] = match *self.0 {
            Connection::Client(_) => [&diallers, &listeners].map(Cipher::new),
            Connection::Server(_) => [&listeners, &diallers].map(Cipher::new),
        };
        Some(Exported { binding, ciphers: Box::new(Ciphers { sending, receiving }) })
    }
}

/// With one choice of each kind, every flight fits a small packet.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, which is not offered here")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![kx_group::X25519],
        ..rustls::crypto::ring::default_provider()
    })
}

fn dialler_config() -> Result<Arc<ClientConfig>, Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyRawKey(provider())))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

fn listener_config() -> Result<Arc<ServerConfig>, Error> {
    let pair = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
    let pair = pair.or(Err(Error::FailedToGetRandomBytes))?;
    let key = sign::any_eddsa_type(&pair.as_ref().into())?;
    let public = key.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(Arc::new(config))
}

#[derive(Debug)]
struct AnyRawKey(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyRawKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.0.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

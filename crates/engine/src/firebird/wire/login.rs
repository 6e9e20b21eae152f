//! Logging in by SRP, whose shared key then encrypts the link, and attaching to the database.

use anyhow::{Context, Result, bail, ensure};
use num_bigint::BigUint;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::link::Link;
use super::op;
use crate::server::{Server, Tls};

const PLUGINS: [&str; 2] = ["Srp256", "Srp"];
/// Firebird's group. Its generator is 2.
const PRIME: &str = "E67D2E994B2F900C3F41F08F5BB2627ED0D49EE1FE767A52EFCD565CD6E768812C3E1E9CE8F0A8BEA6CB13CD29DDEBF7\
    A96D4A93B55D488DF099A15C89DCB0640738EB2CBDD9A8F7BAB561AB1B0DC1C6CDABF303264A08D1BCA932D1F1EE428B619D970F342ABA9A\
    65793B8B2F041AE5364350C16F735F56ECBCA87BD57B29E7";
/// Version 13, for any architecture, with answers that may be held back, at weight 2.
const PROTOCOL: [u32; 5] = [0xffff_800d, 1, 0, 5, 2];

/// How this program shows in `MON$ATTACHMENTS`.
pub fn program() -> String {
    let path = std::env::current_exe().unwrap_or_default();
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn sha1(parts: &[&[u8]]) -> Vec<u8> {
    Sha1::digest(parts.concat()).to_vec()
}

fn hashed(parts: &[&[u8]]) -> BigUint {
    BigUint::from_bytes_be(&sha1(parts))
}

struct Srp {
    user: String,
    password: String,
    prime: BigUint,
    secret: BigUint,
    public: BigUint,
    key: Option<Vec<u8>>,
}

impl Srp {
    fn new(user: &str, password: String) -> Self {
        let quoted = user.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let prime = BigUint::parse_bytes(PRIME.as_bytes(), 16).expect("it is hex");
        let secret = BigUint::from_bytes_be(&rand::random::<[u8; 32]>());
        let public = BigUint::from(2_u8).modpow(&secret, &prime);
        Self {
            user: quoted.map_or_else(|| user.to_uppercase(), str::to_owned),
            password,
            prime,
            secret,
            public,
            key: None,
        }
    }

    /// Our public key, or, once the server has sent the salt and its own, the proof. Numbers are hashed without their
    /// leading zeros.
    fn reply(&mut self, plugin: &[u8], mut challenge: &[u8]) -> Result<Vec<u8>> {
        ensure!(
            PLUGINS.iter().any(|known| known.as_bytes() == plugin),
            "the server wants the login plugin {}; add Srp to its AuthServer and UserManager, and create the user with it",
            String::from_utf8_lossy(plugin)
        );
        if challenge.is_empty() {
            return Ok(self.public.to_str_radix(16).into_bytes());
        }
        let mut field = || {
            let length = u16::from_le_bytes(challenge.split_off(..2)?.try_into().ok()?);
            challenge.split_off(..length.into())
        };
        let (prime, two) = (&self.prime, BigUint::from(2_u8));
        let (salt, theirs) = (field(), field().and_then(|digits| BigUint::parse_bytes(digits, 16)));
        let theirs = theirs.filter(|theirs| theirs % prime != BigUint::ZERO);
        let (salt, theirs) = salt.zip(theirs).context("the server's login challenge is malformed")?;
        let [prime_bytes, our_bytes, their_bytes] = [prime, &self.public, &theirs].map(BigUint::to_bytes_be);

        let multiplier = hashed(&[&prime_bytes, &vec![0; prime_bytes.len() - 1], &[2]]);
        let private = hashed(&[salt, &sha1(&[self.user.as_bytes(), b":", self.password.as_bytes()])]);
        let base = (theirs + prime - multiplier * two.modpow(&private, prime) % prime) % prime;
        let exponent = &self.secret + hashed(&[&our_bytes, &their_bytes]) * private;
        let key = sha1(&[&base.modpow(&exponent, prime).to_bytes_be()]);

        let group = hashed(&[&prime_bytes]).modpow(&hashed(&[&[2]]), prime).to_bytes_be();
        let proved = [&group, &hashed(&[self.user.as_bytes()]).to_bytes_be(), salt, &our_bytes, &their_bytes, &key];
        let proof = if plugin == b"Srp" { sha1(&proved) } else { Sha256::digest(proved.concat()).to_vec() };
        self.key = Some(key);
        Ok(hex::encode(proof).into_bytes())
    }

    fn send(&mut self, link: &mut Link, plugin: &[u8], challenge: &[u8]) -> Result<()> {
        let reply = self.reply(plugin, challenge)?;
        link.put(&[op::CONTINUE_LOGIN])
            .put_sized(&reply)
            .put_sized(plugin)
            .put_sized(PLUGINS.join(",").as_bytes())
            .put(&[0]);
        Ok(())
    }

    /// Answers challenges until the server accepts or refuses.
    fn conclude(&mut self, link: &mut Link, mut plugin: Vec<u8>) -> Result<()> {
        for _ in 0..8 {
            match link.next()? {
                op::CONTINUE_LOGIN => {
                    let (challenge, named, _plugins, _keys) =
                        (link.sized()?, link.sized()?, link.sized()?, link.sized()?);
                    plugin = if named.is_empty() { plugin } else { named };
                    self.send(link, &plugin, &challenge)?;
                }
                operation => return link.rest_of_answer(operation).map(|_| ()),
            }
        }
        link.confused()
    }
}

/// Tags, each with its value after a length of `width` bytes.
fn tagged(width: usize, items: &[(u8, &[u8])]) -> Result<Vec<u8>> {
    ensure!(items.iter().all(|(_, value)| width > 1 || value.len() < 256), "the user's name is too long");
    let item = |(tag, value): &(u8, &[u8])| [&[*tag], &value.len().to_le_bytes()[..width], value].concat();
    Ok(items.iter().flat_map(item).collect())
}

/// `then` queues the first requests, which go with the last step of the login where they can.
pub fn attach(
    link: &mut Link,
    server: &Server,
    password: Option<String>,
    role: &str,
    then: fn(&mut Link),
) -> Result<()> {
    let (mut srp, plugins) = (Srp::new(&server.user, password.unwrap_or_default()), PLUGINS.join(","));
    let public = srp.reply(PLUGINS[0].as_bytes(), &[])?;
    let (first, second) = public.split_at(public.len() / 2);
    // The login, the plugins, the public key in numbered pieces, and that we can encrypt.
    let user = server.user.as_bytes();
    let (first, second) = ([&[0], first].concat(), [&[1], second].concat());
    let identity = [
        (9, user),
        (8, PLUGINS[0].as_bytes()),
        (10, plugins.as_bytes()),
        (7, &first),
        (7, &second),
        (11, &[1, 0, 0, 0]),
    ];
    link.put(&[op::CONNECT, op::ATTACH, 3, 1]).put_sized(server.database.as_bytes());
    link.put(&[1]).put_sized(&tagged(1, &identity)?).put(&PROTOCOL);

    let logs_in_first = match link.next()? {
        op::ACCEPT_AFTER_LOGIN => true,
        op::ACCEPT_WITH_DATA => false,
        op::ACCEPT | op::REJECT => bail!("the server is older than Firebird 3, or has no Srp in its AuthServer"),
        operation => return link.rest_of_answer(operation).and_then(|_| link.confused()),
    };
    link.array::<12>()?;
    let (challenge, plugin, _is_logged_in, _keys) = (link.sized()?, link.sized()?, link.word()?, link.sized()?);
    let mut reply = Vec::new();
    if logs_in_first {
        srp.send(link, &plugin, &challenge)?;
        srp.conclude(link, plugin.clone())?;
        link.put(&[op::ENCRYPT]).put_sized(b"Arc4").put_sized(b"Symmetric");
        link.encrypt(srp.key.as_ref().context("the server did not ask for the password")?)?;
        link.answer()?;
    } else {
        ensure!(
            matches!(server.tls(), Tls::Off | Tls::Preferred),
            "the server does not encrypt; set its WireCrypt = Required, or, on a VPN, add ?sslmode=disable"
        );
        reply = srp.reply(&plugin, &challenge)?;
    }

    // The character set, that names are in UTF-8, the dialect, the user, the role and the program; then the login's next step.
    let program = program();
    let mut options =
        vec![(48, &b"UTF8"[..]), (77, &[]), (63, &[3]), (28, user), (60, role.as_bytes()), (74, program.as_bytes())];
    if !logs_in_first {
        options.extend([(86, &plugin[..]), (85, plugins.as_bytes()), (84, &reply)]);
    }
    link.put(&[op::ATTACH, 0])
        .put_sized(server.database.as_bytes())
        .put_sized(&[vec![2], tagged(4, &options)?].concat());
    if logs_in_first {
        then(link);
        return link.answer().map(|_| ());
    }
    srp.conclude(link, plugin).map(|()| then(link))
}

//! The one spelling of dates and times: `2024-01-31`, `13:05:00.25`, `2024-01-31 13:05:00`, and for an instant the
//! same in UTC followed by `+00:00`. A fraction has no trailing zeros.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use crate::Kind;

/// Respells ISO 8601 `text` for a column of `kind`, or says what would be lost.
pub fn respell(text: &str, kind: &Kind) -> Result<String, &'static str> {
    if is_engines_own(text, kind) {
        return Ok(text.to_owned());
    }
    let unreadable = "is not an ISO 8601 date or time";
    match *kind {
        Kind::Time(digits) => {
            let time = ["%H:%M:%S%.f", "%H:%M"].iter().find_map(|form| NaiveTime::parse_from_str(text, form).ok());
            clock(time.ok_or(unreadable)?, digits)
        }
        Kind::Timestamp(digits) | Kind::Instant(digits) => {
            let moment = parse(text).ok_or(unreadable)?;
            let zone = if matches!(kind, Kind::Instant(_)) { "+00:00" } else { "" };
            Ok(format!("{} {}{zone}", moment.date(), clock(moment.time(), digits)?))
        }
        _ => match parse(text).ok_or(unreadable)? {
            moment if moment.time() == NaiveTime::MIN => Ok(moment.date().to_string()),
            _ => Err("has a time of day"),
        },
    }
}

/// Whether `text` already is `YYYY-MM-DD HH:MM:SS`, which every engine checks for itself.
pub fn is_plain_timestamp(text: &[u8]) -> bool {
    let fits =
        |(byte, form): (&u8, &u8)| if form.is_ascii_digit() { (b'0'..=*form).contains(byte) } else { byte == form };
    text.len() == 19 && text.iter().zip(b"9999-19-39 29:59:59").all(fits) && &text[11..13] < b"24".as_slice()
}

/// Values that one engine holds and the others refuse by themselves: PostgreSQL's infinities and far years, MySQL's
/// zero and impossible dates, and its times beyond a day.
fn is_engines_own(text: &str, kind: &Kind) -> bool {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || b"-:.+ ".contains(&byte));
    let leading = text.bytes().take_while(u8::is_ascii_digit).count();
    if matches!(kind, Kind::Time(_)) {
        let is_long = text.starts_with('-') || text[..leading].parse().is_ok_and(|hours: u32| hours >= 24);
        return is_long && text.contains(':') && is_digits(text);
    }
    let has_zero_part = text.get(4..7) == Some("-00") || text.get(7..10) == Some("-00");
    let is_far = leading > 4 && text[leading..].starts_with('-');
    matches!(text, "infinity" | "-infinity")
        || text.strip_suffix(" BC").is_some_and(is_digits)
        || (is_digits(text) && (has_zero_part || is_far))
        || (*kind == Kind::Date && is_plain_timestamp(format!("{text} 00:00:00").as_bytes()))
}

/// A text with a zone gives the time in UTC.
fn parse(text: &str) -> Option<NaiveDateTime> {
    // Years have four digits: `01-02-03` could be any of three dates.
    if text.as_bytes().get(4) != Some(&b'-') || !text.as_bytes()[..4].iter().all(u8::is_ascii_digit) {
        return None;
    }
    let text = text.replacen('T', " ", 1);
    let naive = ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M"];
    naive
        .iter()
        .find_map(|form| NaiveDateTime::parse_from_str(&text, form).ok())
        .or_else(|| Some(DateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S%.f%#z").ok()?.naive_utc()))
        .or_else(|| Some(NaiveDate::parse_from_str(&text, "%Y-%m-%d").ok()?.into()))
}

fn clock(time: NaiveTime, digits: u8) -> Result<String, &'static str> {
    if time.nanosecond() >= 1_000_000_000 {
        return Err("is a leap second");
    }
    let fraction = format!(".{:09}", time.nanosecond());
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    if fraction.len() > usize::from(digits) + 1 {
        return Err("has more digits of a second than the column keeps");
    }
    Ok(format!("{:02}:{:02}:{:02}{fraction}", time.hour(), time.minute(), time.second()))
}

//! Limits on a run during business hours.

use std::str::FromStr;

use anyhow::Result;
use chrono::{Datelike, Timelike};
use chrono::{Local, NaiveDateTime, Weekday};

const DAY_MINUTES: u32 = 24 * 60;

#[derive(Clone, Debug, Default)]
pub struct Caps {
    /// How many rows a run applies. It applies at least one session, and never a part of one.
    pub rows: Option<usize>,
    /// Bytes a second, in either direction.
    pub bandwidth: Option<usize>,
    pub hours: BusinessHours,
}

/// By this machine's clock. A span that ends at or before its start runs into the next day.
#[derive(Clone, Debug, PartialEq)]
pub struct BusinessHours {
    /// From Monday.
    days: [bool; 7],
    /// Minutes since midnight.
    from: u32,
    until: u32,
}

impl Default for BusinessHours {
    fn default() -> Self {
        Self { days: [true, true, true, true, true, false, false], from: 7 * 60, until: 19 * 60 }
    }
}

impl FromStr for BusinessHours {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let minutes = |text: &str| {
            let (hour, minute) = text.trim().split_once(':').unwrap_or((text.trim(), "0"));
            let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|minute| *minute < 60)?);
            Some(u32::from(hour) * 60 + u32::from(minute)).filter(|minutes| *minutes <= DAY_MINUTES)
        };
        let parse = || {
            let typed = typed.replace(['–', '—'], "-");
            let (days, times) = typed.split_at(typed.find(|letter: char| letter.is_ascii_digit())?);
            let (from, until) = times.split_once('-')?;
            let mut hours = Self { days: [days.trim().is_empty(); 7], from: minutes(from)?, until: minutes(until)? };
            // "9-5" is more likely to end in the afternoon than the next morning.
            if !until.contains(':') && (hours.until..=DAY_MINUTES / 2).contains(&hours.from) && hours.until > 0 {
                return None;
            }
            for span in days.split(',').filter(|span| !span.trim().is_empty()) {
                let (first, last) = span.split_once('-').unwrap_or((span, span));
                let (first, last) = (first.trim().parse::<Weekday>().ok()?, last.trim().parse::<Weekday>().ok()?);
                let days = std::iter::successors(Some(first), |day| (*day != last).then(|| day.succ()));
                days.for_each(|day| hours.days[day.num_days_from_monday() as usize] = true);
            }
            Some(hours)
        };
        parse().ok_or("write it by the 24-hour clock, as in 'Mon-Fri 07:00-19:00' or 'Tue,Thu-Sat 18:00-02:00'")
    }
}

impl BusinessHours {
    fn include(&self, time: NaiveDateTime) -> bool {
        let (minute, is_open) =
            (time.hour() * 60 + time.minute(), |day: Weekday| self.days[day.num_days_from_monday() as usize]);
        if self.from < self.until {
            return is_open(time.weekday()) && (self.from..self.until).contains(&minute);
        }
        (is_open(time.weekday()) && minute >= self.from) || (is_open(time.weekday().pred()) && minute < self.until)
    }
}

impl Caps {
    fn in_force(&self, cap: Option<usize>) -> Option<usize> {
        cap.filter(|_| self.hours.include(Local::now().naive_local()))
    }

    pub(crate) fn bytes_a_second(&self) -> Option<usize> {
        self.in_force(self.bandwidth)
    }
}

/// What one run has used of its caps.
#[derive(Default)]
pub struct Allowance {
    pub caps: Caps,
    rows: usize,
    /// A session has been left for a later run.
    pub is_spent: bool,
}

impl Allowance {
    pub fn of(caps: Caps) -> Self {
        Self { caps, ..Self::default() }
    }

    /// How many of the sessions with these numbers of rows may be applied.
    pub fn admit(&mut self, sessions: impl Iterator<Item = usize>) -> usize {
        let most = self.caps.in_force(self.caps.rows).unwrap_or(usize::MAX);
        let admitted = sessions.take_while(|rows| {
            self.is_spent |= self.rows > 0 && self.rows.saturating_add(*rows) > most;
            self.rows += rows;
            !self.is_spent
        });
        admitted.count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hours_are_read_as_people_type_them() {
        assert_eq!(" monday – FRI  7 - 19:00 ".parse(), Ok(BusinessHours::default()));
        assert!(
            ["", "Mon-Fri", "Mon-Fry 7-19", "7-25", "7:60-9"]
                .iter()
                .all(|typed| typed.parse::<BusinessHours>().is_err())
        );
        // 2024-01-01 is a Monday.
        let cases = [
            ("Mon-Fri 7-19", "01T07:00", true),
            ("Mon-Fri 7-19", "01T19:00", false),
            ("Mon-Fri 7-19", "06T12:00", false),
            ("Fri-Sun 18-02", "01T01:59", true),
            ("Fri-Sun 18-02", "05T01:59", false),
            ("0-24", "07T23:59", true),
        ];
        for (hours, time, expected) in cases {
            let moment = format!("2024-01-{time}:00").parse().unwrap();
            assert_eq!(hours.parse::<BusinessHours>().unwrap().include(moment), expected, "{hours} at {time}");
        }
    }
}

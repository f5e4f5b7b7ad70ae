"""The words that may stand before a parenthesis in MySQL and MariaDB, whose catalogues do not say what is harmless."""

_KEYWORDS = """
    against all and any as between binary both by case character columns cube distinct distinctrow div else escape
    except exists for from group grouping having in index intersect interval is join key lateral leading like match mod
    not of on or over partition regexp rlike rollup row select sets some straight_join then to trailing union using
    value values varying when where xor
"""
_TYPES = "bigint datetime dec decimal double float int integer nchar numeric smallint tinyint varbinary varchar"
_AGGREGATES = """
    any_value avg bit_and bit_or bit_xor count cume_dist dense_rank first_value group_concat lag last_value lead max
    median min nth_value ntile percent_rank percentile_cont percentile_disc rank row_number std stddev stddev_pop
    stddev_samp sum var_pop var_samp variance
"""
_NUMBERS = """
    abs acos asin atan atan2 bin bit_count ceil ceiling conv cos cot crc32 crc32c degrees exp floor greatest least ln
    log log10 log2 oct pi pow power radians rand round sign sin sqrt tan trunc truncate
"""
_TEXT = """
    ascii bit_length char char_length character_length charset chr coercibility collation concat concat_ws elt
    export_set extractvalue field find_in_set format format_bytes from_base64 hex insert instr lcase left length lengthb
    locate lower lpad ltrim make_set md5 mid natural_sort_key octet_length ord position quote regexp_instr regexp_like
    regexp_replace regexp_substr repeat replace reverse right rpad rtrim sformat sha sha1 sha2 soundex space strcmp
    substr substring substring_index to_base64 to_char to_number trim ucase uncompress unhex upper weight_string
"""
_TIMES = """
    add_months adddate addtime convert_tz curdate current_date current_time current_timestamp curtime date date_add
    date_format date_sub datediff day dayname dayofmonth dayofweek dayofyear extract from_days from_unixtime get_format
    hour last_day localtime localtimestamp makedate maketime microsecond minute month monthname now period_add
    period_diff quarter sec_to_time second str_to_date subdate subtime sysdate time time_format time_to_sec timediff
    timestamp timestampadd timestampdiff to_date to_days to_seconds unix_timestamp utc_date utc_time utc_timestamp week
    weekday weekofyear year yearweek
"""
_OTHERS = """
    bin_to_uuid cast coalesce column_get column_json convert database decode_oracle default if ifnull inet6_aton
    inet6_ntoa inet_aton inet_ntoa is_ipv4 is_ipv6 is_uuid isnull linestring mbrcontains mbrintersects mbrwithin nullif
    nvl nvl2 point polygon rownum schema uuid uuid_to_bin version
"""

ALLOWED_CALLS = frozenset(" ".join([_KEYWORDS, _TYPES, _AGGREGATES, _NUMBERS, _TEXT, _TIMES, _OTHERS]).split())

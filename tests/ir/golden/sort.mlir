func.func @main(%in0: tensor<4xf32>) -> (tensor<4xi64>) {
  %v0 = "stablehlo.iota"() {iota_dimension = 0 : i64} : () -> (tensor<4xi32>)
  %v1 = "stablehlo.bitcast_convert"(%in0) : (tensor<4xf32>) -> (tensor<4xi32>)
  %v2 = "stablehlo.constant"() {value = dense<-2147483648> : tensor<i32>} : () -> (tensor<i32>)
  %v3 = "stablehlo.not"(%v2) : (tensor<i32>) -> (tensor<i32>)
  %v4 = "stablehlo.broadcast_in_dim"(%v3) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<4xi32>)
  %v5 = "stablehlo.and"(%v1, %v4) : (tensor<4xi32>, tensor<4xi32>) -> (tensor<4xi32>)
  %v6 = "stablehlo.negate"(%v5) : (tensor<4xi32>) -> (tensor<4xi32>)
  %v7 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v8 = "stablehlo.broadcast_in_dim"(%v7) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<4xi32>)
  %v9 = "stablehlo.compare"(%v1, %v8) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<4xi32>, tensor<4xi32>) -> (tensor<4xi1>)
  %v10 = "stablehlo.select"(%v9, %v6, %v5) : (tensor<4xi1>, tensor<4xi32>, tensor<4xi32>) -> (tensor<4xi32>)
  %v11 = "stablehlo.constant"() {value = dense<2139095040> : tensor<i32>} : () -> (tensor<i32>)
  %v12 = "stablehlo.broadcast_in_dim"(%v11) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<4xi32>)
  %v13 = "stablehlo.compare"(%v5, %v12) {comparison_direction = #stablehlo<comparison_direction GT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<4xi32>, tensor<4xi32>) -> (tensor<4xi1>)
  %v14 = "stablehlo.broadcast_in_dim"(%v3) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<4xi32>)
  %v15 = "stablehlo.select"(%v13, %v14, %v10) : (tensor<4xi1>, tensor<4xi32>, tensor<4xi32>) -> (tensor<4xi32>)
  %v16, %v17, %v18 = "stablehlo.sort"(%v15, %in0, %v0) ({
  ^bb0(%v19: tensor<i32>, %v20: tensor<i32>, %v21: tensor<f32>, %v22: tensor<f32>, %v23: tensor<i32>, %v24: tensor<i32>):
  %v25 = "stablehlo.compare"(%v19, %v20) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<i32>, tensor<i32>) -> (tensor<i1>)
  "stablehlo.return"(%v25) : (tensor<i1>) -> ()
  }) {dimension = 0 : i64, is_stable = true} : (tensor<4xi32>, tensor<4xf32>, tensor<4xi32>) -> (tensor<4xi32>, tensor<4xf32>, tensor<4xi32>)
  %v26 = "stablehlo.convert"(%v18) : (tensor<4xi32>) -> (tensor<4xi64>)
  return %v26 : tensor<4xi64>
}

func.func @main(%in0: tensor<8x3xf32>, %in1: tensor<1xi32>) -> (tensor<3xf32>) {
  %v0 = "stablehlo.reshape"(%in1) : (tensor<1xi32>) -> (tensor<i32>)
  %v1 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v2 = "stablehlo.iota"() {iota_dimension = 0 : i64} : () -> (tensor<8xi32>)
  %v3 = "stablehlo.broadcast_in_dim"(%v0) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<8xi32>)
  %v4 = "stablehlo.compare"(%v2, %v3) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<8xi32>, tensor<8xi32>) -> (tensor<8xi1>)
  %v5 = "stablehlo.broadcast_in_dim"(%v4) {broadcast_dimensions = array<i64: 0>} : (tensor<8xi1>) -> (tensor<8x3xi1>)
  %v6 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<8x3xf32>)
  %v7 = "stablehlo.select"(%v5, %in0, %v6) : (tensor<8x3xi1>, tensor<8x3xf32>, tensor<8x3xf32>) -> (tensor<8x3xf32>)
  %v8 = "stablehlo.reduce"(%v7, %v1) ({
  ^bb0(%v9: tensor<f32>, %v10: tensor<f32>):
  %v11 = "stablehlo.add"(%v9, %v10) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v11) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 0>} : (tensor<8x3xf32>, tensor<f32>) -> (tensor<3xf32>)
  return %v8 : tensor<3xf32>
}
